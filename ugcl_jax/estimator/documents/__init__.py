"""From labelled boxes to the fields of documents."""
