"""The training loop: phases, schedule, mixed precision, averaged weights and checkpoints."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from pathcli.errors import ModelError, UsageError
from pathcli.files import replacing
from pathcli.nets.pgt.loss import Truth, pgt_losses
from pathcli.nets.pgt.model import PGT
from pathcli.runtime import Progress
from pathcli.threads import usable_cores
from pathcli.training.crops import Batch, Crops

CHECKPOINT_SECONDS = 30
WARM_UP_STEPS = 100
AVERAGING_STEPS = 200
MOST_LOADERS = 14

Row = dict[str, Any]


class Trainer:
    """Holds all that changes in a run. `average` is the network to keep."""

    def __init__(self, net: PGT, crops: Crops, checkpoint: Path) -> None:
        self.net, self.crops, self.checkpoint = net.train(), crops, checkpoint
        self.recipe, self.device = crops.recipe, net.prompts.device
        self.average = copy.deepcopy(net).eval().requires_grad_(False)
        self.class_weights = crops.class_weights().to(self.device)
        self.optimiser = torch.optim.AdamW(self._parameter_groups(), betas=(0.9, 0.99), fused=True)
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu:
            torch.cuda.set_device(self.device)  # or pinning memory would open the first GPU too
        old_gpu = self.on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.half = torch.float16 if old_gpu else torch.bfloat16
        self.scaler = torch.GradScaler(self.device.type, enabled=old_gpu)
        self.identity = {"recipe": self.recipe.model_dump_json(), "data": crops.fingerprint()}
        self.history: list[Row] = []  # a row for each finished step
        if checkpoint.exists():
            self._resume()

    def run(
        self, validate: Callable[[], Row], report: Callable[[], None], progress: Progress
    ) -> None:
        """`validate` adds to a step's row; `report` is called whenever the run has been saved."""
        total = self.recipe.steps.total
        loader = DataLoader(
            self.crops,
            batch_size=None,
            sampler=range(len(self.history), total),
            # On a CPU a batch takes a twentieth of its step, and workers would only take cores.
            num_workers=min(usable_cores() - 1, MOST_LOADERS) if self.on_gpu else 0,
            pin_memory=self.on_gpu,
        )
        save_at = time.monotonic() + CHECKPOINT_SECONDS
        progress("training", len(self.history), total)
        for batch in loader:
            try:
                row = self._step(batch)
            except torch.OutOfMemoryError as error:
                raise ModelError(f"{self.device} ran out of memory; lower batch_size") from error
            step, validations = row["step"], self.recipe.validations
            validating = step * validations // total > (step - 1) * validations // total
            self.history.append(row | validate() if validating else row)
            now = time.monotonic()
            if validating or now > save_at:
                self._save()
                report()
                # A large model is saved less often, so that saving stays under 2% of the time.
                save_at = now + max(CHECKPOINT_SECONDS, 50 * (time.monotonic() - now))
            progress("training", step, total)

    def _step(self, batch: Batch) -> Row:
        step, steps, net = len(self.history), self.recipe.steps, self.net
        torch.manual_seed(hash((self.recipe.seed, step)))
        phase = steps.phase_at(step)
        net.prompted = self.average.prompted = phase != "pretune"
        net.backbone.requires_grad_(phase != "prompt")
        warm_up = min(WARM_UP_STEPS, 1 + steps.total // 10)
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak_lr"] * min((step + 1) / warm_up, 1 - step / steps.total)

        images, *labels = (tensor.to(self.device, non_blocking=True) for tensor in batch[:4])
        truths = [Truth(*own) for own in zip(*(x.split(batch.counts) for x in labels), strict=True)]
        with torch.autocast(self.device.type, self.half, enabled=self.on_gpu):
            terms = pgt_losses(net, images, truths, self.class_weights, self.recipe.mpp)
        losses = torch.stack(list(terms.values()))
        if not losses.isfinite().all():
            raise ModelError(f"the loss is not finite at step {step + 1}; lower the learning rates")

        self.optimiser.zero_grad()
        self.scaler.scale(losses.sum()).backward()
        self.scaler.unscale_(self.optimiser)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 2.0)
        self.scaler.step(self.optimiser)
        self.scaler.update()

        share = 1 / min(1 + step / 10, AVERAGING_STEPS)
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average.parameters()), list(net.parameters()), share)
        named = {f"loss_{name}": value for name, value in zip(terms, losses.tolist(), strict=True)}
        return {"step": step + 1, "phase": phase, "loss": sum(named.values()), **named}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups: dict[tuple[float, float], list[torch.Tensor]] = {}
        for name, parameter in self.net.named_parameters():
            in_backbone = name.startswith("backbone.")
            rate = self.recipe.backbone_learning_rate if in_backbone else self.recipe.learning_rate
            decay = 0.05 if name.endswith("weight") and parameter.ndim > 1 else 0.0
            groups.setdefault((rate, decay), []).append(parameter)
        return [
            {"params": parameters, "peak_lr": rate, "weight_decay": decay}
            for (rate, decay), parameters in groups.items()
        ]

    def _parts(self) -> dict[str, Any]:
        return {
            "net": self.net,
            "average": self.average,
            "optimiser": self.optimiser,
            "scaler": self.scaler,
        }

    def _save(self) -> None:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        with replacing(self.checkpoint) as temporary, temporary.open("wb") as file:
            torch.save({**state, **self.identity, "history": self.history}, file)

    def _resume(self) -> None:
        try:
            state = torch.load(self.checkpoint, self.device, weights_only=True)
            saved = {name: state[name] for name in self.identity}
        except Exception as error:  # a strange archive fails in many ways
            raise UsageError(
                f"{self.checkpoint} is damaged, or not pathcli's; choose another --out"
            ) from error
        for name, value in self.identity.items():
            if saved[name] != value:
                raise UsageError(
                    f"{self.checkpoint.parent} holds an unfinished run whose {name} differs; "
                    "repeat its command to resume it, or choose another --out"
                )
        for name, part in self._parts().items():
            if state[name]:  # the scaler has no state where it was not needed
                part.load_state_dict(state[name])
        self.history = state["history"]
