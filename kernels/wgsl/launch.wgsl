// What every kernel shares. One thread makes one word of a dense target, or two for a wide type.
//
// A kernel adds `element`, which gives the value at an index of the target. All that it reads lies
// in `source`, at addresses that count bytes and wrap, so that a stride may be negative.
// Python declares THREADS, TARGET and the fields of Args.

@group(0) @binding(0) var<uniform> args: Args;
@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<storage, read_write> result: array<u32>;

fn word(address: u32) -> u32 { return source[address >> 2]; }
fn load_8(address: u32) -> Bits { return Bits(word(address) >> (8 * (address & 3)) & 0xFF, 0); }
fn load_16(address: u32) -> Bits { return Bits(word(address) >> (8 * (address & 2)) & 0xFFFF, 0); }
fn load_32(address: u32) -> Bits { return Bits(word(address), 0); }
fn load_64(address: u32) -> Bits { return Bits(word(address), word(address + 4)); }

// A caller's bool may hold any byte.
fn load_bool(address: u32) -> Bits { return truth(load_8(address).x != 0); }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let thread = args.first_thread + id.x;
  let each = max(32 / TARGET.width, 1);
  if thread * each >= args.count { return; }
  var packed = Bits();
  for (var i = 0u; i < each; i++) {
    let value = canonical(element(min(thread * each + i, args.count - 1)), TARGET);
    packed |= value << Bits(i * TARGET.width);
  }
  if TARGET.width == 64 {
    result[2 * thread] = packed.x;
    result[2 * thread + 1] = packed.y;
  } else {
    result[thread] = packed.x;
  }
}
