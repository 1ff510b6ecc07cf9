"""Train one small network on Fashion-MNIST with each routing as its head, and with an MLP head.

Usage: python benchmarks/routings.py DATA_DIR. Each model is tested once, after the last step.
"""

import argparse
from functools import partial

import torch
from harness import print_header, print_machine, print_row
from memory import measure_peak_growth, run_in_new_process
from torch import Tensor, nn
from torch.utils.data import DataLoader

from caps_plugins import list_routings
from caps_plugins.data import FashionMNIST
from caps_plugins.layers import CapsuleHead
from caps_plugins.losses import MarginLoss


class Network(nn.Module):
    """Three convolutions down to 4 x 4, then 256 capsules of 8 routed to 10 of 16."""

    def __init__(self, routing: str | None) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for channels in ((1, 24), (24, 48), (48, 64)):
            self.body.extend(
                [nn.Conv2d(*channels, 3, 2, 1, bias=False), nn.BatchNorm2d(channels[1]), nn.ReLU()]
            )
        self.has_routing = routing is not None
        if routing is None:  # About as many parameters as the vote transforms.
            self.head = nn.Sequential(
                nn.Flatten(), nn.Linear(1024, 320), nn.ReLU(), nn.Linear(320, 10)
            )
        else:
            self.head = CapsuleHead(64, 10, routing, grid=4, caps=16)

    def forward(self, images: Tensor) -> Tensor:
        out = self.head(self.body((images / 128 - 1).to(memory_format=torch.channels_last)))
        return out.activation if self.has_routing else out


def train_and_test(
    routing: str | None, data: str, epochs: int
) -> tuple[float, float, float, float]:
    """Return thousands of parameters, test accuracy, peak memory growth and training time."""
    torch.manual_seed(0)
    model = Network(routing).to(memory_format=torch.channels_last)
    loader = DataLoader(FashionMNIST(data, val_fraction=0), 128, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(loader) + 1)
    loss = nn.CrossEntropyLoss() if routing is None else MarginLoss()
    model(next(iter(loader))[0][:32]).sum().backward()  # Loads the kernels.

    def train() -> None:
        for _ in range(epochs):
            for images, target in loader:
                optimizer.zero_grad()
                loss(model(images), target).backward()
                optimizer.step()
                schedule.step()

    cost = measure_peak_growth(train)
    test_set = FashionMNIST(data, "test")
    with torch.no_grad():
        correct_count = sum(
            (model.eval()(x).argmax(dim=1) == y).sum().item() for x, y in DataLoader(test_set, 250)
        )
    return (
        sum(p.numel() for p in model.parameters()) / 1e3,
        100 * correct_count / len(test_set),
        *cost,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA_DIR")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    print_machine()
    columns = "Head", "Parameters, thousands", "Test accuracy, %", "Peak growth, MB", "Training, s"
    print_header(f"Fashion-MNIST, {args.epochs} epochs, one seed", *columns)
    for name in (None, *list_routings()):
        print_row(
            name or "MLP",
            *run_in_new_process(partial(train_and_test, name, args.data, args.epochs)),
        )
