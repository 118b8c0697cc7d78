"""Trains the two small networks in models/ocr/weights/, in minutes on one core.

python recipes/scripts/train.py GATE_FOLDER WORK_FOLDER

`ink` tells which pixels of a line are letters, and `script` which script they are in. Strips are
drawn on the gate's training photos, with wordfreq's words, in the fonts of these Debian packages:
fonts-noto-core fonts-noto-cjk fonts-dejavu fonts-freefont-ttf fonts-lato fonts-urw-base35
fonts-paratype fonts-comfortaa fonts-play fonts-gfs-neohellenic fonts-bebas-neue fonts-comic-neue
fonts-league-spartan fonts-dancingscript fonts-kaushanscript fonts-leckerli-one fonts-arabeyes
fonts-sil-scheherazade culmus fonts-nakula fonts-deva-extra fonts-samyak-deva fonts-sil-annapurna
fonts-aksharyogini2 fonts-unfonts-core fonts-woowa-bm fonts-wqy-microhei fonts-arundina
fonts-thai-tlwg. Lines that the detector finds in the gate's training images are added as Latin.
"""

import json
import random
import sys
from pathlib import Path

import cv2
import drawing
import numpy as np
import torch
from drawing import HEIGHT, SCRIPTS, WIDTH
from PIL import Image
from torch import nn
from torch.nn import functional

from memetag.models.budget import Budget
from memetag.models.ocr.detection import find_lines
from memetag.models.ocr.ink import with_marks
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings

DRAWN, REAL_IMAGES, WINDOWS_OF_A_REAL_LINE = 60_000, 300, 2
INK_STEPS, STEPS_ON_TRUE_INK, STEPS_ON_FOUND_INK, FOUND = 3000, 4500, 2000, 24_000
WEIGHTS = Path(__file__).parents[2] / "models/ocr/weights"


def layer(inputs, outputs, kernel=3, stride=1, padding=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Script(nn.Module):
    def __init__(self):
        super().__init__()
        self.columns = nn.Sequential(
            layer(1, 24, 6, 4),
            layer(24, 48, 3, 2),
            layer(48, 64, 3, (2, 1)),
            layer(64, 128, 3, 1, (0, 1)),
            layer(128, 128, 1, 1, 0),
        )
        self.head = nn.Conv2d(256, len(SCRIPTS), 1)

    def forward(self, ink):  # (n, 48, width) -> (n, scripts, windows of 192 pixels)
        columns = self.columns(ink[:, None])
        pools = (functional.max_pool2d, functional.avg_pool2d)
        windows = torch.cat([pool(columns, (1, 24), (1, 6)) for pool in pools], 1)
        return self.head(windows)[:, :, 0]


class Ink(nn.Module):
    """A U-Net."""

    def __init__(self):
        super().__init__()
        self.half_size = layer(3, 16, 4, 2)
        self.quarter = layer(16, 32, 3, 2)
        self.eighth = nn.Sequential(layer(32, 48, 3, 2), layer(48, 48), layer(48, 32))
        self.up_to_quarter = nn.Sequential(layer(32, 32), layer(32, 16, 1, 1, 0))
        self.up_to_half = nn.Sequential(layer(32, 16), nn.Conv2d(16, 4, 3, 1, 1))

    def forward(self, pixels):  # (n, 48, width, 3) -> (n, 48, width)
        half = self.half_size(pixels.permute(0, 3, 1, 2).float() / 127.5 - 1)
        quarter = self.quarter(half)
        quarter = quarter + functional.interpolate(self.eighth(quarter), scale_factor=2)
        context = functional.interpolate(self.up_to_quarter(quarter), scale_factor=2)
        return functional.pixel_shuffle(self.up_to_half(torch.cat([half, context], 1)), 2)[:, 0]


def strips(gate, file):
    rng = random.Random(0)
    rows = [json.loads(line) for line in (gate / "train.jsonl").read_text().splitlines()]

    def pictures(rows):
        return (np.asarray(Image.open(gate / row["image"]).convert("RGB")) for row in rows)

    photos = list(pictures(row for row in rows if row["source"] == "photos"))
    shares = [share for share, _ in SCRIPTS.values()]
    labels = rng.choices(range(len(SCRIPTS)), shares, k=DRAWN)
    drawn = (drawing.strip(list(SCRIPTS)[label], photos, rng) for label in labels)
    pixels, inks = map(list, zip(*drawn, strict=True))
    detector = OcrNetworks.load(Runtime.choose(RuntimeSettings(device="cpu"))).detector
    latin = [row for row in rows if row["source"] not in ("shop_signs", "charts", "receipts")]
    for picture in pictures(rng.sample(latin, REAL_IMAGES)):
        for box in find_lines(detector, picture, range(len(picture)), Budget())[:15]:
            line = with_marks(box).strip(picture)
            for _ in range(WINDOWS_OF_A_REAL_LINE):
                start = rng.randint(0, max(0, line.shape[1] - WIDTH))
                pixels.append(line.take(range(start, start + WIDTH), 1, mode="wrap"))
                labels.append(0)
    small = (cv2.resize(p, (128, 32), interpolation=cv2.INTER_AREA) for p in pixels[DRAWN:])
    greys = [cv2.cvtColor(p, cv2.COLOR_RGB2GRAY) for p in small]
    np.savez(file, pixels=pixels[:DRAWN], inks=inks, greys=greys, labels=labels)


def fit(network, steps, loss_of_a_batch, rate):
    network.train().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, pct_start=0.1)
    losses = []
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of_a_batch()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if step % 500 == 0:
            print(f"step {step}: loss {np.mean(losses[-500:]):.4f}", flush=True)
    return network.eval()


def export(network, example, name):
    axes = {"pixels": {2: "width"}}
    file = WEIGHTS / f"{name}.onnx"
    torch.onnx.export(
        network.eval(), (example,), file, input_names=["pixels"], dynamic_axes=axes, dynamo=False
    )


def fit_ink(pixels, inks):
    network = Ink()

    def loss():
        rows, start = torch.randint(len(inks), (12,)), random.randint(0, WIDTH - 2 * HEIGHT)
        part = slice(start, start + 2 * HEIGHT)
        logits = network(pixels[rows, :, part]).float()
        return functional.binary_cross_entropy_with_logits(logits, inks[rows, :, part] / 255)

    return nn.Sequential(fit(network, INK_STEPS, loss, 8e-3), nn.Sigmoid())


def fit_script(network, inks, labels, steps, rate):
    def loss():
        rows = torch.randint(len(inks), (48,))
        batch = inks[rows].roll((random.randint(-2, 2), random.randint(-6, 6)), (1, 2)) / 255
        return functional.cross_entropy(network(batch)[:, :, 0].float(), labels[rows])

    return fit(network, steps, loss, rate)


def found_ink(ink, pixels, greys):
    """What the ink network makes of some drawn strips, and of the real ones."""
    real = torch.from_numpy(np.stack([cv2.resize(grey, (WIDTH, HEIGHT)) for grey in greys]))
    strips = torch.cat([pixels[:FOUND], real[..., None].expand(-1, -1, -1, 3)])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return torch.cat([(255 * ink(batch)).byte() for batch in strips.split(8)])


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    gate, stored = Path(sys.argv[1]), Path(sys.argv[2]) / "strips.npz"
    if not stored.exists():
        strips(gate, stored)
    data = np.load(stored)
    pixels, inks, labels = (torch.from_numpy(data[name]) for name in ("pixels", "inks", "labels"))
    export(ink := fit_ink(pixels, inks), pixels[:1], "ink")
    script = fit_script(Script(), inks, labels, STEPS_ON_TRUE_INK, 8e-3)
    found = found_ink(ink, pixels, data["greys"])
    fit_script(script, found, torch.cat([labels[:FOUND], labels[DRAWN:]]), STEPS_ON_FOUND_INK, 3e-3)
    export(nn.Sequential(script, nn.Softmax(1)), found[:1] / 255, "script")
