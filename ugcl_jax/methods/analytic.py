"""The exact methods: `analytic`, which is the default, and any one encoder with its readout."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from ugcl_jax.errors import InputError
from ugcl_jax.exact.linear import Linear
from ugcl_jax.graphs.collection import Items
from ugcl_jax.methods.closed_form.documents import DocumentLearner
from ugcl_jax.methods.closed_form.graph_views import GraphViews, LinkViews, NodeInGraphViews
from ugcl_jax.methods.closed_form.large_graph import LargeGraphLearner
from ugcl_jax.methods.closed_form.learner import ExactLearner
from ugcl_jax.methods.closed_form.molecule_views import views_of_molecules
from ugcl_jax.methods.closed_form.node_views import LargeGraphViews
from ugcl_jax.methods.closed_form.views import EncoderView, Views
from ugcl_jax.methods.contract import Learner
from ugcl_jax.methods.frozen import Frozen
from ugcl_jax.methods.recipe import Recipe
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.params import Params
from ugcl_jax.models.random_features import (
    DiffusionFeatures,
    GraphFeatures,
    NeighbourFeatures,
    PooledFeatures,
    SurroundingFeatures,
)
from ugcl_jax.models.row_features import RowFeatures
from ugcl_jax.models.temporal import LinkFeatures


@dataclass(frozen=True)
class ExactReadout:
    """How outputs are read from one encoder's vectors.

    Attributes:
        solver: for classes. A numeric target always gets ridge.
        standardise: as in `Linear`.
        least_shrinkage: with `most_shrinkage`, where an automatic one may lie.
        sample_size: the vectors that are kept to choose it.
    """

    solver: Literal["lda", "ridge"] = "lda"
    standardise: bool = False
    least_shrinkage: float = 1e-8
    most_shrinkage: float = 10.0
    sample_size: int = 2048

    def view_of(self, settings: Settings, encoder: Any) -> EncoderView:
        search = {"least": self.least_shrinkage, "most": self.most_shrinkage}
        linear = Linear(ridge=self.solver == "ridge", standardise=self.standardise, **search)  # type: ignore[arg-type, unused-ignore]
        return EncoderView(Frozen(settings, encoder), linear, self.sample_size)


ONE_ENCODER: dict[str, tuple[Any, ExactReadout]] = {
    "graphs": (GraphFeatures(), ExactReadout(standardise=True)),
    # Nodes drift as their graph grows, which leaving one out cannot show; shrinkage guards it.
    "nodes": (DiffusionFeatures(), ExactReadout(least_shrinkage=0.3)),
    # Blank boxes taken as background hide some fields, and that noise drives the choice too high.
    "nodes-in-graphs": (NeighbourFeatures(), ExactReadout(most_shrinkage=0.1)),
    "links": (LinkFeatures(), ExactReadout()),
}
"""By scenario, the only encoder of a model of release 0.1, and the readout of any lone encoder."""

VIEWS = {
    "graphs": lambda width: GraphViews(
        PooledFeatures(width), folded_bits=min(2 * width, 1024), descriptor_units=min(width, 256)
    ),
    "nodes": lambda width: LargeGraphViews(RowFeatures(width)),
    "nodes-in-graphs": lambda width: NodeInGraphViews(SurroundingFeatures(width)),
    "links": lambda width: LinkViews(LinkFeatures(width)),
}
"""By scenario, the views for a number of `random_features`."""

LEARNERS: dict[str, type[ExactLearner]] = {
    "nodes": LargeGraphLearner,
    "nodes-in-graphs": DocumentLearner,
}
"""The scenarios that need more than `ExactLearner`."""


def closed_form(
    settings: Settings,
    encoder: Any,
    readout: Literal["lda", "ridge"] = "lda",
    *,
    standardise: bool = False,
) -> Learner:
    """A learner that reads a frozen encoder's vectors by exact streaming LDA or ridge regression.

    Args:
        settings: for the scenario, the target, `pooling` and `shrinkage`.
        encoder: an `Encoder`; a `Backbone`, such as that from `from_flax`, with the weights that
            its `init` gives; or a `Reservoir`. The first task fixes it, and its inputs' scaling.
        readout: for classes. With `regression`, it is always ridge.
        standardise: shrink each of the vectors' columns in proportion to its variance, for an
            encoder whose columns differ in scale.
    """
    if readout not in ("lda", "ridge"):
        raise InputError(f'readout is {readout!r}, but should be "lda" or "ridge"')
    return exact_learner(settings, encoder, ExactReadout(readout, standardise))


def exact_learner(settings: Settings, encoder: Any, readout: ExactReadout) -> Learner:
    """The learner of one frozen encoder, with all of its readout's options."""
    view = readout.view_of(settings, encoder)
    return ExactLearner(settings, lambda model, task: view).learner()


def _build(settings: Settings, views: Any, encoder: Any) -> Learner:
    """A user's encoder takes the place of all the views. Otherwise a model shows which it has."""
    usual, readout = ONE_ENCODER[settings.scenario]
    if settings.regression:
        readout = ExactReadout("ridge", readout.standardise)
    if encoder is not None:
        return exact_learner(settings, encoder, readout)
    one = cache(lambda: readout.view_of(settings, replace(usual, width=settings.random_features)))

    def views_for(model: Params | None, task: Items | None) -> Views:
        if model is not None and "scaler" in model:
            return one()
        if isinstance(views, GraphViews):
            return views_of_molecules(settings, views, model, task) or views
        return views

    return LEARNERS.get(settings.scenario, ExactLearner)(settings, views_for).learner()


ANALYTIC = Recipe(
    _build,
    frozenset({"keep", "random_features", "shrinkage"}),
    {"random_features": lambda settings: ONE_ENCODER[settings.scenario][0].width},
    lambda settings: {"views": VIEWS[settings.scenario](settings.random_features), "encoder": None},
)
