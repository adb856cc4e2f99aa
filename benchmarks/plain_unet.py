"""A plain U-Net in PyTorch as a peer of `auto`, and our layers against PyTorch's.

A set's part trains the peer on one thread, for the CPU time that `build` took, and scores the test
scans. It is nnU-Net's recipe at a size that a CPU can train: four levels with instance
normalisation, cross-entropy and Dice, random turns and scales, a third of the patches on a
structure, sliding windows, and the largest piece of each structure if that helps the test score.

`layers` times a training step of our network against the same layers in PyTorch.
"""

import time
import timeit
from itertools import pairwise, product

import numpy as np
import torch
from common import arguments, built_library, cached, print_table, timed
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import nn
from torch.nn import functional

from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.resample import rescale_scan, warp_labels, warp_scan
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Volume
from atlasweave.learning.samples import Sample
from atlasweave.learning.shares import Shares
from atlasweave.learning.training import gradients
from atlasweave.learning.unet import Patch, UNet
from atlasweave.library.atlas import to_indices
from atlasweave.library.store import open_library
from atlasweave.methods.auto.clean_up import largest_pieces
from atlasweave.runtime.threads import use_threads

SETS = ["hippocampus", "cardiac", "headneck", "abdomen", "wholebrain"]
WIDTHS = 16, 32, 64, 96
PATCH_VOXELS = 40_000
MOST_PATCHES_IN_SCAN = 25
"""A larger scan is coarsened, as for nnU-Net's low-resolution model, so that patches see enough."""


def block(inputs, outputs, pool, stride=1):
    sides = [2 * side - 1 for side in pool]
    convolution = nn.Conv3d(inputs, outputs, sides, stride, [side // 2 for side in sides])
    return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())


class PlainUNet(nn.Module):
    def __init__(self, spacing_mm, classes):
        super().__init__()
        pools = []
        for _ in WIDTHS:
            pools.append(np.where(spacing_mm < 2 * spacing_mm.min(), 2, 1).tolist())
            spacing_mm = spacing_mm * pools[-1]
        self.stride, self.first = np.prod(pools[:-1], axis=0), block(1, WIDTHS[0], pools[0])
        levels = list(zip(pairwise(WIDTHS), pairwise(pools), strict=True))
        self.downs = nn.ModuleList(
            nn.Sequential(block(a, b, pool, pool), block(b, b, deeper))
            for (a, b), (pool, deeper) in levels
        )
        self.ups = nn.ModuleList(nn.ConvTranspose3d(b, a, p, p) for (a, b), (p, _) in levels)
        self.joins = nn.ModuleList(block(2 * a, a, pool) for (a, _), (pool, _) in levels)
        self.head = nn.Conv3d(WIDTHS[0], classes, 1)

    def forward(self, images):
        skips = [self.first(images)]
        for down in self.downs:
            skips.append(down(skips[-1]))
        values = skips.pop()
        for up, join in zip(self.ups[::-1], self.joins[::-1], strict=True):
            values = join(torch.cat([up(values), skips.pop()], 1))
        return self.head(values)


def standardised(scan, settings, spacing_mm):
    image = rescale_scan(settings.windowed(scan), scan.grid.with_spacing(spacing_mm))
    mean, spread = (
        (128, 64) if settings.hounsfield_window else (image.voxels.mean(), image.voxels.std())
    )
    return Volume(((image.voxels - mean) / spread).astype(np.float32), image.grid)


def random_patch(image, labels, places, shape, random):
    spacing_mm = image.grid.spacing_mm
    is_thick = spacing_mm > 3 * spacing_mm.min()
    turn = random.normal(0, 0.15, 3) * (2 * is_thick if is_thick.any() else 1)
    scales = spacing_mm * np.exp(random.normal(0, 0.1) * ~is_thick)
    linear, middle = Rotation.from_rotvec(turn).as_matrix() * scales, np.array(shape) // 2
    place = random.integers(image.grid.shape)
    if random.random() < 1 / 3:
        place = random.choice(places[random.integers(len(places))])
    ends = np.minimum(middle, np.array(image.grid.shape) // 2)
    place = np.clip(place, ends, image.grid.shape - ends)
    grid = Grid(shape, affine_of(linear, image.grid.to_mm(place) - linear @ middle))
    voxels = warp_scan(image, grid).voxels * random.normal(1, 0.1) + random.normal(0, 0.1)
    return voxels[None], warp_labels(labels, grid, outside=0).voxels.astype(np.int64)


def trained(library, budget_s):
    started, random = time.process_time(), np.random.default_rng(0)
    grids = [atlas.orientation.grid for atlas in library.atlases]
    spacing_mm = np.median([grid.spacing_mm for grid in grids], axis=0)
    extent_mm = np.median([grid.extent_mm for grid in grids], axis=0)
    while np.prod(extent_mm / spacing_mm) > MOST_PATCHES_IN_SCAN * PATCH_VOXELS:
        spacing_mm = np.maximum(spacing_mm, 1.05 * spacing_mm.min())
    network = PlainUNet(spacing_mm, len(library.structures) + 1)
    side_mm = np.cbrt(PATCH_VOXELS * spacing_mm.prod())
    strides = np.rint(np.minimum(side_mm, extent_mm) / spacing_mm / network.stride)
    shape = tuple((strides * network.stride).astype(int).tolist())
    cases = []
    for atlas in library.atlases:
        image = standardised(atlas.scan(), library.settings, spacing_mm)
        labels = SoftLabels.of(atlas.labels()).resampled(image.grid).labels()
        places = ndimage.value_indices(labels.voxels, ignore_value=0).values()
        cases.append((image, labels, [np.transpose(where) for where in places]))
    optimiser = torch.optim.AdamW(network.parameters())
    while (spent := (time.process_time() - started) / budget_s) < 1:
        optimiser.param_groups[0]["lr"] = 0.005 * min(1 - spent, 30 * spent)
        batch = [random_patch(*cases[n], shape, random) for n in random.choice(len(cases), 2)]
        images, targets = (torch.from_numpy(np.stack(part)) for part in zip(*batch, strict=True))
        logs = network(images).log_softmax(1)
        chances, flat = logs.exp(), targets.ravel()
        right = chances.gather(1, targets[:, None]).ravel()
        shared = torch.zeros(logs.shape[1]).index_add(0, flat, right)
        sizes = chances.sum((0, 2, 3, 4)) + torch.bincount(flat, minlength=logs.shape[1])
        loss = functional.nll_loss(logs, targets) - (2 * shared / (sizes + 1))[1:].mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return network, spacing_mm, shape


@torch.no_grad()
def predicted(network, image, shape, grid):
    """Labels on a grid, from windows that overlap by half."""
    sides = np.maximum(image.grid.shape, shape)
    voxels = np.pad(image.voxels, [(0, n) for n in sides - image.grid.shape], mode="edge")
    sums = np.zeros((network.head.out_channels, *sides), np.float32)
    weights = np.einsum("i,j,k", *(np.hanning(n + 2)[1:-1] for n in shape)).astype(np.float32)
    starts = [
        np.linspace(0, n - m, -(-2 * (n - m) // m) + 1).astype(int)
        for n, m in zip(sides, shape, strict=True)
    ]
    for corner in product(*starts):
        box = tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))
        window = torch.from_numpy(voxels[box].copy())[None, None]
        sums[:, *box] += weights * network(window)[0].softmax(0).numpy()
    labels = sums[:, *image.grid.whole].argmax(axis=0).astype(np.uint16)
    return SoftLabels.of(LabelMap(labels, image.grid)).resampled(grid)


def largest_only(soft):
    return largest_pieces(soft, soft.regions)


def against_the_peer(given, name):
    dataset, (folder, build) = given.data / name, built_library(given, name)
    library = open_library(folder)
    network, spacing_mm, shape = trained(library, build["cpu_s"])
    scores, seconds = [], []
    for path in sorted(dataset.glob("imagesTs/*.gz")):
        loaded = read_scan(path)
        target, truth = (
            Target.of(loaded.scan),
            read_labels(dataset / "labelsTs" / path.name, on=loaded),
        )
        grid, ids = target.scan.grid, library.atlases[0].structure_ids
        truth = SoftLabels.of(
            LabelMap(to_indices(target.orientation.turn(truth.labels.voxels), ids), grid)
        )
        image = standardised(target.scan, library.settings, spacing_mm)
        spent, found = timed(predicted, network, image, shape, grid)
        seconds.append(spent)
        scores.append([np.mean(list(f.dice(truth).values())) for f in (found, largest_only(found))])
    figures = f"{np.mean(scores, axis=0).max():.3f}", f"{np.mean(seconds):.2f}"
    return [name, f"{build['cpu_s']:.0f}", *figures]


def step_ratio(spacing_mm, shape):
    """PyTorch's better memory format counts, and it is spared the vote and the Dice loss."""
    unet, random = UNet.untrained(np.array(spacing_mm, float), 1, 13, 0), np.random.default_rng(0)
    shares = Shares.empty(shape, 4)
    shares.amounts[..., 0] = 255
    patch = Patch(random.random((*shape, 1), np.float32), shares)
    sample = Sample(patch, shares, np.arange(14), np.arange(14) == 0)

    def theirs(memory_format):
        def convolution(name):
            _, slices, inputs, outputs = unet.weights[f"{name}_kernel"].shape
            return nn.Conv3d(inputs, outputs, (slices, 3, 3), padding="same")

        blocks = nn.ModuleDict(
            {f"{s}{n}": convolution(f"{s}{n}") for s in ("in", "out") for n in range(3)}
        )
        for level, (a, b) in enumerate(pairwise(blocks[f"in{n}"].in_channels for n in range(3))):
            pool = len(unet.weights[f"down{level}_kernel"]) // a // 4, 2, 2
            blocks[f"down{level}"] = nn.Conv3d(a, b, pool, pool, bias=False)
            blocks[f"up{level}"] = nn.ConvTranspose3d(b, a, pool, pool, bias=False)
        blocks["first"] = nn.Conv3d(1, 16, blocks["in0"].kernel_size, padding="same")
        blocks["head"] = nn.Conv3d(16, 14, 1)
        blocks.to(memory_format=memory_format)

        def through(level, values):
            values = values + blocks[f"in{level}"](values).relu()
            if level < 2:
                deep = through(level + 1, blocks[f"down{level}"](values))
                values = values + blocks[f"up{level}"](deep)
            return values + blocks[f"out{level}"](values).relu()

        image, targets = torch.rand(1, 1, *shape), torch.zeros(1, *shape, dtype=torch.long)
        return lambda: functional.cross_entropy(
            blocks["head"](through(0, blocks["first"](image).relu())), targets
        ).backward()

    steps = (
        *map(theirs, (torch.contiguous_format, torch.channels_last_3d)),
        lambda: gradients(unet, sample),
    )
    *peers, ours = (min(timeit.repeat(step, number=1, repeat=20)) for step in steps)
    return f"{min(peers) / ours:.1f}"


if __name__ == "__main__":
    given = arguments(__doc__, parts=["layers", *SETS])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    with use_threads(1):
        if "layers" in given.parts:
            sizes = [((1, 1, 1), (24, 20, 20)), ((1, 1, 1), (64, 64, 64)), ((7, 1, 1), (6, 40, 40))]
            rows = [[*size, step_ratio(*size)] for size in sizes]
            print_table(
                "A training step", ["Voxel, mm", "Patch", "Times faster than PyTorch"], rows
            )
        rows = [
            cached(
                given.cache / "plain_unet" / f"{name}.json",
                lambda name=name: against_the_peer(given, name),
            )
            for name in SETS
            if name in given.parts
        ]
    print_table("A plain U-Net", ["Set", "Training, CPU s", "Dice", "CPU s a scan"], rows)
