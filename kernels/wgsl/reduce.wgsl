// Reduces a group of neighbours along one axis, as a balanced tree. The next launch reduces the
// groups' results in the same way. Python adds `evaluate`, as for map.wgsl, `combine` and GROUP.

fn element(index: u32) -> Bits {
  let group = index / args.inner % args.groups;
  let count = min(args.length - group * GROUP, GROUP);
  // The roots of the finished subtrees, the largest first.
  var roots: array<Bits, firstTrailingBit(GROUP) + 1>;
  var depth = 0u;
  for (var i = 0u; i < count; i++) {
    var value = evaluate(index, group * GROUP + i);
    let remaining = select(countOneBits(i + 1) - 1, 0, i + 1 == count);
    for (; depth > remaining; depth--) { value = combine(roots[depth - 1], value); }
    roots[depth] = value;
    depth++;
  }
  return roots[0];
}
