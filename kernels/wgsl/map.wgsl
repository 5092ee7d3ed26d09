// Evaluates an expression at each element. Python adds `evaluate`, which takes the index of an
// element of the target, and a number of steps along the reduced axis.

fn element(index: u32) -> Bits { return evaluate(index, 0); }
