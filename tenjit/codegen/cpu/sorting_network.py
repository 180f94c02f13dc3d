"""A bitonic sorting network over a few vector registers.

An element's place in the sorted order is a number. Some of its bits select the vector, and the
others the lane. A step of the network compares the places that differ in one bit. If that bit
selects the vector, the step is a minimum and a maximum of whole vectors. So a bit that selects the
lane first trades places with one that does not, by one round of a transpose.
"""

from collections.abc import Iterator, Sequence

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value


def sort_vectors(vectors: Sequence[Value]) -> list[Value]:
    """The elements of 2, 4, 8 or more vectors, in ascending order. None may be NaN."""
    network = _Network(vectors)
    done, bits = len(network.in_vector), len(network.in_vector) + len(network.in_lane)
    for low, high in _odd_even_mergesort(len(vectors)):
        network.order(low, high)
    merges = [(top, bit) for top in range(done, bits) for bit in range(top, -1, -1)]
    high_bits = list(range(len(network.in_lane), bits))
    needed = [bit for _, bit in merges] + high_bits
    for step, (top, bit) in enumerate(merges):
        distance = network.bring(bit, needed[step + 1 :])
        if bit == top:
            network.reverse_upper_half(top, distance)
        for low in network.lower_half(distance):
            network.order(low, low + distance)
    for bit in high_bits:
        network.bring(bit, high_bits)
    lanes = [_spread(lane, network.in_lane) for lane in range(network.lanes)]
    places = range(0, 1 << bits, network.lanes)
    rows = (network.vectors[_spread(place, network.in_vector)] for place in places)
    return [b.shuffle(row, row, lanes) for row in rows]


class _Network:
    def __init__(self, vectors: Sequence[Value]) -> None:
        self.vectors, self.lanes = list(vectors), vectors[0].lanes
        count = len(vectors).bit_length() - 1
        #: Which bit of the place each bit of a vector's number, and of a lane's, stands for.
        self.in_vector = list(range(count))
        self.in_lane = list(range(count, count + self.lanes.bit_length() - 1))

    def lower_half(self, distance: int) -> list[int]:
        return [number for number in range(len(self.vectors)) if not number & distance]

    def order(self, low: int, high: int) -> None:
        x, y = self.vectors[low], self.vectors[high]
        # In this order of operands, 0.0 and -0.0 both survive a comparison with each other.
        self.vectors[low], self.vectors[high] = b.smaller(x, y), b.larger(y, x)

    def bring(self, bit: int, needed: list[int]) -> int:
        """Let `bit` select the vector, in place of the bit that is `needed` last. Returns how far
        apart the vectors are that differ in it."""
        if bit in self.in_lane:
            evicted = max(self.in_vector, key=lambda other: [*needed, other].index(other))
            v, n = self.in_vector.index(evicted), self.in_lane.index(bit)
            self.in_vector[v], self.in_lane[n] = bit, evicted
            self._transpose(1 << v, 1 << n)
        return 1 << self.in_vector.index(bit)

    def _transpose(self, distance: int, step: int) -> None:
        lows = [n - step + self.lanes if n & step else n for n in range(self.lanes)]
        for low in self.lower_half(distance):
            pair = self.vectors[low], self.vectors[low + distance]
            self.vectors[low] = b.shuffle(*pair, lows)
            self.vectors[low + distance] = b.shuffle(*pair, [n + step for n in lows])

    def reverse_upper_half(self, top: int, distance: int) -> None:
        """Make each two sorted runs of `2**top` places one bitonic run."""
        across, along = (_spread((1 << top) - 1, bits) for bits in (self.in_vector, self.in_lane))
        before, lanes = list(self.vectors), [n ^ along for n in range(self.lanes)]
        for low in self.lower_half(distance):
            vector = before[(low + distance) ^ across]
            self.vectors[low + distance] = b.shuffle(vector, vector, lanes) if along else vector


def _spread(place: int, bits: list[int]) -> int:
    """The number that is made of these bits of `place`."""
    return sum((place >> bit & 1) << position for position, bit in enumerate(bits))


def _odd_even_mergesort(count: int) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's network, which has fewer than the bitonic one."""
    for level in range(count.bit_length() - 1):
        run = 1 << level
        for gap in (run >> n for n in range(level + 1)):
            for low in range(gap % run, count - gap):
                if not (low - gap % run) & gap and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap
