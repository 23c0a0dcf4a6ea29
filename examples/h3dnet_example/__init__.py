"""One loss and one field for h3dnet. Its docs/extending.md walks through them."""
