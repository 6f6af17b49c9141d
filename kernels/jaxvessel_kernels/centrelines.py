"""Smooth centrelines and sub-pixel widths.

Points are float64 (n, 2) as (row, col). Several lines are stored end to end, with the
(lines + 1,) offsets at which they start. `soft` is a uint8 (h, w) map whose vessels lie
above `level`. Most lines are short, so the private steps work on the first `n` rows of buffers
that serve every line.
"""

import math

import numpy as np

from jaxvessel_kernels.jit import at, inlined, kernel

_RAY_STEP_PX = 0.5
_NEAR = 24  # points to either side that say what width is usual; vessels taper
# The pull of a skeleton pixel on the centreline, where that of a measured midpoint is 1.
_SKELETON_WEIGHT = 0.01
# The squared error that one more degree of freedom must remove to be more than pixel noise.
_NOISE_PX2 = 0.3
_DIRECTIONS = np.array([(math.sin(k * math.pi / 6), math.cos(k * math.pi / 6)) for k in range(6)])


@inlined
def _sample(soft: np.ndarray, row: float, col: float) -> float:
    """Bilinear interpolation; -1 outside the picture."""
    if not ((row >= 0) & (row < soft.shape[0] - 1) & (col >= 0) & (col < soft.shape[1] - 1)):
        return -1.0
    r, c = int(row), int(col)
    down, right = row - r, col - c
    upper = soft[at(r), at(c)] * (1 - right) + soft[at(r), at(c + 1)] * right
    lower = soft[at(r + 1), at(c)] * (1 - right) + soft[at(r + 1), at(c + 1)] * right
    return upper * (1 - down) + lower * down


@inlined
def _chord(
    soft: np.ndarray, level: float, row: float, col: float, down: float, right: float, reach: float
) -> tuple[float, float]:
    """Distances to the vessel's edge along a unit direction and against it.

    Their sum is NaN if an edge is not met within reach.
    """
    start, along, against = _sample(soft, row, col), math.nan, math.nan
    for _ in range(2):
        before, distance, along, against = start, 0.0, against, math.nan
        while before > level and distance < reach:
            distance += _RAY_STEP_PX
            value = _sample(soft, row + distance * down, col + distance * right)
            if 0 <= value <= level:
                against = distance - _RAY_STEP_PX * (level - value) / (before - value)
            before = value
        down, right = -down, -right
    return along, against


@kernel
def clearances(soft: np.ndarray, level: float, points: np.ndarray, reach: float) -> np.ndarray:
    """Half the shortest chord of the vessel through each point, of six directions."""
    radii = np.zeros(len(points))
    for i in range(len(points)):
        shortest = 2 * reach
        for k in range(len(_DIRECTIONS)):
            down, right = _DIRECTIONS[k, 0], _DIRECTIONS[k, 1]
            along, against = _chord(soft, level, points[i, 0], points[i, 1], down, right, shortest)
            if along + against < shortest:
                shortest = along + against
                radii[i] = shortest / 2
    return radii


@kernel
def _smooth(
    points: np.ndarray, n: int, weights: np.ndarray, scale: float, out: np.ndarray, band: np.ndarray
) -> None:
    """`smooth`, by elimination in a band. `out` may be `points`, and `band` is (n, 5) scratch."""
    stiffness, row, col = scale**6 if n >= 4 else 0.0, points[0, 0], points[0, 1]
    # What the rows so far take from the next three: from their entries, and their right sides.
    a0 = a1 = a2 = b0 = b1 = c0 = row1 = row2 = row3 = col1 = col2 = col3 = 0.0
    s0 = s1 = s2 = 0.0  # the stiffness of the third differences that begin 0, 1, ... rows back
    for i in range(n):
        s0, s1, s2, s3 = stiffness if i < n - 3 else 0.0, s0, s1, s2
        inverse = 1 / (s0 + 9 * (s1 + s2) + s3 + weights[i] - a0)
        e1, e2, e3 = -3 * (s0 + s2) - 9 * s1 - a1, 3 * (s0 + s1) - a2, -s0
        f1, f2, f3 = e1 * inverse, e2 * inverse, e3 * inverse
        a0, a1, a2, b0, b1, c0 = b0 + f1 * e1, b1 + f1 * e2, f1 * e3, c0 + f2 * e2, f2 * e3, f3 * e3
        y = weights[i] * (points[i, 0] - row) - row1
        x = weights[i] * (points[i, 1] - col) - col1
        row1, row2, row3 = row2 + f1 * y, row3 + f2 * y, f3 * y
        col1, col2, col3 = col2 + f1 * x, col3 + f2 * x, f3 * x
        band[i, 0], band[i, 1], band[i, 2] = f1, f2, f3
        band[i, 3], band[i, 4] = y * inverse, x * inverse
    row1 = row2 = row3 = col1 = col2 = col3 = 0.0
    for back in range(n):
        i = at(n - 1 - back)
        f1, f2, f3 = band[i, 0], band[i, 1], band[i, 2]
        row1, row2, row3 = band[i, 3] - f3 * row3 - f2 * row2 - f1 * row1, row1, row2
        col1, col2, col3 = band[i, 4] - f3 * col3 - f2 * col2 - f1 * col1, col1, col2
        out[i, 0], out[i, 1] = row + row1, col + col1


def smooth(points: np.ndarray, scale: float) -> np.ndarray:
    """Whittaker's smoother on third differences, for evenly spaced points.

    It halves a wave of 2 pi `scale` samples and leaves one of three times that length within
    0.2%, so it removes the pixel staircase without flattening bends.
    """
    out, n = np.empty_like(points), len(points)
    _smooth(points, n, np.ones(n), scale, out, np.empty((n, 5)))
    return out


@inlined
def _heading(points: np.ndarray, before: int, after: int) -> tuple[float, float]:
    """The unit direction from one point to another."""
    down = points[at(after), 0] - points[at(before), 0]
    right = points[at(after), 1] - points[at(before), 1]
    length = max(math.sqrt(down * down + right * right), 1e-12)
    return down / length, right / length


@inlined
def distance(points: np.ndarray, i: int, j: int) -> float:
    """The distance between two points."""
    down, right = points[at(j), 0] - points[at(i), 0], points[at(j), 1] - points[at(i), 1]
    return math.sqrt(down * down + right * right)


@inlined
def _fit(
    points: np.ndarray,
    n: int,
    weights: np.ndarray,
    scale: float,
    step: float,
    out: np.ndarray,
    line: np.ndarray,
    band: np.ndarray,
) -> None:
    """Smooth at `scale`, or more stiffly as long as that discards nothing but pixel noise.

    The staircase of a nearly straight line has steps longer than any fixed scale, and would
    pass for curvature. `step` is the points' spacing in pixels. `line` is scratch.
    """
    best_cost = math.inf
    for _ in range(6):
        _smooth(points, n, weights, scale, line, band)
        cost = _NOISE_PX2 / min(step, 1.0) * (n / (3 * scale))  # degrees of freedom
        for i in range(n):
            before, after = at(max(i - 1, 0)), at(min(i + 1, n - 1))
            down, right = line[after, 0] - line[before, 0], line[after, 1] - line[before, 1]
            off = (points[i, 0] - line[i, 0]) * right - (points[i, 1] - line[i, 1]) * down
            cost += weights[i] * off * off / max(down * down + right * right, 1e-24)
        if cost >= best_cost:
            break
        for i in range(n):
            out[i, 0], out[i, 1] = line[i, 0], line[i, 1]
        best_cost, scale = cost, scale * 1.4
    # The smoother straightens the ends of a bend a little. Tukey's twicing puts that back.
    for i in range(n):
        line[i, 0], line[i, 1] = points[i, 0] - out[i, 0], points[i, 1] - out[i, 1]
    _smooth(line, n, weights, scale / 1.2, line, band)
    for i in range(n):
        out[i, 0], out[i, 1] = out[i, 0] + line[i, 0], out[i, 1] + line[i, 1]


@kernel
def _resample(points: np.ndarray, n: int, step: float, out: np.ndarray, along: np.ndarray) -> int:
    """`resample` into `out`, as far as that reaches. Returns the count; `along` is scratch."""
    along[0] = total = 0.0
    for i in range(1, n):
        total += distance(points, i - 1, i)
        along[at(i)] = total
    count, j = min(max(int(total / step + 0.5), 1) + 1, len(out)), 0
    for i in range(count):
        target = total * i / (count - 1)
        while j < n - 2 and along[at(j + 1)] < target:
            j += 1
        here, after = at(j), at(j + 1)
        share = (target - along[here]) / max(along[after] - along[here], 1e-12)
        out[i, 0] = points[here, 0] + share * (points[after, 0] - points[here, 0])
        out[i, 1] = points[here, 1] + share * (points[after, 1] - points[here, 1])
    return count


def resample(points: np.ndarray, step: float) -> np.ndarray:
    """Evenly spaced points along a polyline, about `step` apart, with both its ends."""
    out = np.empty((int(np.hypot(*np.diff(points, axis=0).T).sum() / step) + 3, 2))
    return out[: _resample(points, len(points), step, out, np.empty(len(points)))]


@inlined
def _centre(
    soft: np.ndarray,
    level: float,
    line: np.ndarray,
    n: int,
    first: int,
    last: int,
    reach: float,
    widths: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Move `line[first:last]` midway between the edges, and fill `widths` and `weights`."""
    roots = found = scratch[0, 2] = scratch[0, 3] = 0.0  # running sums; columns 0 and 1 are shifts
    for i in range(n):
        widths[i] = math.nan
        if first <= i < last:
            down, right = _heading(line, max(i - 1, 0), min(i + 1, n - 1))
            one, other = _chord(soft, level, line[i, 0], line[i, 1], right, -down, reach)
            widths[i] = one + other
            scratch[i, 0], scratch[i, 1] = right * (one - other) / 2, -down * (one - other) / 2
            if one + other > 0:
                roots, found = roots + math.sqrt(one + other), found + 1
        scratch[i + 1, 2], scratch[i + 1, 3] = roots, found
    for i in range(n):
        # A ray that ran up a side branch is far longer than those near it. Roots discount it.
        low, high = at(max(i - _NEAR, 0)), at(min(i + _NEAR + 1, n))
        root = (scratch[high, 2] - scratch[low, 2]) / max(scratch[high, 3] - scratch[low, 3], 1.0)
        if widths[i] < 1.4 * root**2 + 1:
            weights[i] = 1.0
            line[i, 0] += scratch[i, 0]
            line[i, 1] += scratch[i, 1]
        else:
            weights[i] = _SKELETON_WEIGHT
            widths[i] = math.nan


@kernel
def refine(
    soft: np.ndarray,
    level: float,
    chains: np.ndarray,
    starts: np.ndarray,
    margins: np.ndarray,
    step: float,
    scale: float,
    reach: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Turn chains of skeleton pixels into smooth centrelines with points `step` px apart.

    No width is taken within `margins` (lines, 2) px of a line's two ends, nor beyond `reach` px
    to either side. `scale` is that of `smooth`. Returns points, widths (NaN where there is
    none) and starts.
    """
    longest = 0
    for k in range(len(starts) - 1):
        longest = max(longest, starts[k + 1] - starts[k])
    most = int(2 * longest / step) + 2  # points of one line
    room = int(2 * len(chains) / step) + 2 * len(starts) + most
    points, widths = np.empty((room, 2)), np.empty(room)
    offsets = np.zeros(len(starts), np.int64)
    line, other, band = np.empty((most, 2)), np.empty((most, 2)), np.empty((most + 1, 5))
    ones, weights, along = np.ones(most), np.empty(most), np.empty(max(most, longest))
    for k in range(len(starts) - 1):
        n = _resample(chains[starts[k] :], starts[k + 1] - starts[k], step, other, along)
        _smooth(other, n, ones, 0.6 * scale, other, band)
        n = _resample(other, n, step, line, along)
        first, last = int(margins[k, 0] / step + 0.5), n - int(margins[k, 1] / step + 0.5)
        _centre(soft, level, line, n, first, last, reach, widths[offsets[k] :], weights, band)
        _fit(line, n, weights, scale, step, points[offsets[k] :], other, band)
        offsets[k + 1] = offsets[k] + n
    return points[: offsets[-1]], widths[: offsets[-1]], offsets


@kernel
def steps_and_normals(points: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (n,) length of line that each point stands for, and (n, 2) unit normals to one side."""
    steps, normals = np.empty(len(points)), np.empty((len(points), 2))
    for k in range(len(starts) - 1):
        first, last, behind = starts[k], starts[k + 1] - 1, 0.0
        for i in range(first, last + 1):
            ahead = distance(points, i, min(i + 1, last))
            down, right = _heading(points, max(i - 1, first), min(i + 1, last))
            steps[at(i)], behind = (behind + ahead) / 2, ahead
            normals[at(i), 0], normals[at(i), 1] = right, -down
    return steps, normals


@kernel
def corners(
    normals: np.ndarray, starts: np.ndarray, span: int, cosine: float, where: np.ndarray
) -> np.ndarray:
    """bool (n,): the points between two that are `span` apart and more askew than `cosine`.

    Bool (n,) `where` must hold at the point midway between the two.
    """
    sharp = np.zeros(len(normals), np.bool_)
    for k in range(len(starts) - 1):
        for i in range(starts[k], starts[k + 1] - span):
            one, other = at(i), at(i + span)
            alike = normals[one, 0] * normals[other, 0] + normals[one, 1] * normals[other, 1]
            if alike < cosine and where[at(i + span // 2)]:
                for between in range(i + 1, i + span):
                    sharp[between] = True
    return sharp


@kernel
def stretches(where: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """(runs, 2): start and stop of each stretch of one line on which bool (n,) `where` holds."""
    cuts, count = np.empty(2 * len(where) + 2, np.int64), 0
    for k in range(len(starts) - 1):
        within = False
        for i in range(starts[k], starts[k + 1]):
            cuts[at(count)] = i
            count += where[at(i)] != within
            within = where[at(i)]
        cuts[count] = starts[k + 1]
        count += within
    return cuts[:count].reshape(-1, 2)


@kernel
def nearest_pixels(points: np.ndarray, height: int, width: int) -> np.ndarray:
    """(n,): the flat index of the pixel that is nearest to each point, in a picture of a size."""
    pixels = np.empty(len(points), np.int64)
    for i in range(len(points)):
        row = min(max(int(np.rint(points[i, 0])), 0), height - 1)
        pixels[i] = row * width + min(max(int(np.rint(points[i, 1])), 0), width - 1)
    return pixels
