"""Makes any output viewable: `layout` finds the pictures in an array, and `paint` draws them."""
