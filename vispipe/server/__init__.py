"""A model behind HTTP. A request goes through `app`, `bodies`, `costs` and `scheduler`."""
