"""The same under PyTorch Lightning, whose checkpoints hold the loader's state with no code of yours.

python examples/lightning_resume.py testdata/sample.tgz checkpoints
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from webloader import MultiWebLoader, RandomResizedCrop


class Classifier(lightning.LightningModule):
    def __init__(self, urls):
        super().__init__()
        self.urls = urls
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 10))

    def train_dataloader(self):
        crop = RandomResizedCrop(16, scale=(0.6, 1))
        return MultiWebLoader(
            self.urls, fields="png cls", transforms=[crop, None], shuffle=True, batch_size=8, converters="torch"
        )

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def train(urls, folder):
    torch.manual_seed(0)
    model = Classifier(urls)
    saver = ModelCheckpoint(folder, "latest", every_n_train_steps=1, enable_version_counter=False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, callbacks=saver, logger=False)
    latest = Path(folder, "latest.ckpt")
    trainer.fit(model, ckpt_path=latest if latest.exists() else None)
    return model


if __name__ == "__main__":
    train(*sys.argv[1:])
