"""Seeded progressive JPEGs under any valid scan script, as annex G of ITU-T T.81 describes them."""

import itertools
import struct

import numpy as np

from support import jpeg_maker
from support.jpeg_maker import coded, segment, stuffed, table

RUNS = [r << 4 for r in range(16)]  # the ends of bands, and sixteen zeros


def script(rng, count):
    """Scans as (components, first, last, earlier bit, bit), in a random order that is valid."""
    bits, scans = np.full((count, 64), -1), []
    depth, cuts = rng.choice([0, 1, 2, 5]), rng.choice([0, 0.5, 0.8])
    while bits.any():
        c, k = rng.choice(np.argwhere(bits))
        k = k if bits[c, 0] >= 0 and rng.random() < 0.9 else 0 if bits[c, 0] else k
        now, first, last, members = bits[c, k], k, k, [c]
        while k and first > 1 and bits[c, first - 1] == now:
            first -= 1
        while k and last < 63 and bits[c, last + 1] == now:
            last += 1
        if k and len(scans) < 12 and rng.random() < cuts:
            first, last = (first, k) if rng.random() < 0.5 else (k, last)
        if not k:
            members = [
                n for n in range(count) if bits[n, 0] == now and (n == c or rng.random() < 0.7)
            ]
        bit = now - 1 if now > 0 else rng.integers(depth + 1)
        bits[members, first : last + 1] = bit
        scans.append((members, int(first), int(last), int(max(now, 0)), int(bit)))
    return scans


class Bands:
    """Writes the AC bands of one restart interval."""

    def __init__(self, codes):
        self.codes, self.text, self.run, self.held = codes, "", 0, ""

    def end_run(self):
        if self.run:
            self.text += self.codes[self.run.bit_length() - 1 << 4] + f"{self.run:b}"[1:]
        self.text, self.run, self.held = self.text + self.held, 0, ""
        return self.text

    def add(self, band, bit, is_refinement):
        sizes = [abs(value) >> bit for value in band]
        is_new = [size == 1 if is_refinement else size > 0 for size in sizes]
        zeros, corrections = 0, ""
        for k, size in enumerate(sizes):
            if size and zeros > 15 and any(is_new[k:]):
                self.end_run()
                self.text += self.codes[0xF0] + corrections + self.codes[0xF0] * (zeros // 16 - 1)
                zeros, corrections = zeros % 16, ""
            if is_new[k]:
                self.end_run()
                self.text += coded(self.codes, zeros, size if band[k] > 0 else -size) + corrections
                zeros, corrections = 0, ""
            elif size:
                corrections += str(size & 1)
            else:
                zeros += 1
        if zeros or corrections:
            self.run, self.held = self.run + 1, self.held + corrections
        if self.run == 32767:
            self.end_run()


def _scan(rng, scan, planes, sampling, size):
    members, first, last, earlier, bit = scan
    is_alone, most = len(members) == 1, np.max(sampling, axis=0)[::-1]
    units = {c: (1, 1) if is_alone else sampling[c] for c in members}
    down, across = -(
        -np.multiply(size, sampling[members[0]][::-1] if is_alone else 1) // (8 * most)
    )
    sizes = [1] if earlier else range(1, 7)
    symbols = [*RUNS, *(run | s for run in RUNS for s in sizes)] if first else list(range(12))
    tables = [table(rng, rng.permutation(symbols).tolist()) for _ in range(rng.integers(1, 4))]
    chosen = {c: int(rng.integers(len(tables))) for c in members}
    interval, mcus = int(rng.choice([0, 0, 0, 1, 3, 40])), list(np.ndindex(down, across))
    data = b"".join(
        segment(0xC4, bytes([16 * bool(first) + n]) + huffman[0])
        for n, huffman in enumerate(tables)
    )
    names = itertools.chain(*((c + 1, 17 * chosen[c]) for c in members))
    data += segment(0xDD, struct.pack(">H", interval))
    data += segment(0xDA, [len(members), *names, first, last, earlier << 4 | bit])
    for number, start in enumerate(range(0, len(mcus), interval or len(mcus))):
        bands, previous = Bands(tables[chosen[members[0]]][1]), dict.fromkeys(members, 0)
        for (y, x), c in itertools.product(mcus[start:][: interval or None], members):
            h, v = units[c]
            for block in planes[c][y * v : y * v + v, x * h : x * h + h].reshape(-1, 64).tolist():
                level = block[0] >> bit
                if first:
                    bands.add(block[first : last + 1], bit, earlier > 0)
                elif earlier:
                    bands.text += str(level & 1)
                else:
                    bands.text += coded(tables[chosen[c]][1], 0, level - previous[c])
                    previous[c] = level
        data += stuffed(bands.end_run(), number)
    return data


def by_hand(rng, sampling=None, size=None, scans=None, density=None):
    """Random coefficients, with the samplings, tables and scripts that Pillow cannot write."""
    declared = sampling or jpeg_maker.SAMPLINGS[rng.integers(len(jpeg_maker.SAMPLINGS))]
    sampling = declared if len(declared) > 1 else [(1, 1)]
    size = size or jpeg_maker.size(rng, 70)
    mcus, planes = -(-np.array(size) // (8 * np.max(sampling, axis=0)[::-1])), []
    for h, v in sampling:
        shape = (*mcus * (v, h), 64)
        chance = rng.choice(density or [0, 0, 0.05, 0.3, 1], (*shape[:2], 1))
        levels = rng.choice([-40, -9, -3, -2, -1, -1, 1, 1, 2, 3, 6, 17], shape)
        planes.append(levels * (rng.random(shape) < chance))
        planes[-1][..., 0] = rng.integers(-250, 250, shape[:2])
    frame = struct.pack(">BHHB", 8, *size, len(declared))
    frame += bytes(x for c, (h, v) in enumerate(declared) for x in (c + 1, h << 4 | v, c))
    data = b"\xff\xd8" + segment(0xC2, frame)
    for scan in scans or script(rng, len(sampling)):
        # A component keeps the quantisers that are in force at its first scan.
        data += b"".join(segment(0xDB, [c, *rng.integers(1, 4, 64).tolist()]) for c in scan[0])
        data += _scan(rng, scan, planes, sampling, size)
    return data + b"\xff\xd9"


def any_file(rng, largest=150):
    return by_hand(rng) if rng.random() < 0.6 else jpeg_maker.by_pillow(rng, largest, True)
