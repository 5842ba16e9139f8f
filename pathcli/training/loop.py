"""The one training loop: schedule, mixed precision, averaged weights and checkpoints."""

import copy
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pathcli.errors import ModelError, UsageError
from pathcli.runtime.files import replacing
from pathcli.runtime.progress import Progress
from pathcli.runtime.threads import usable_cores
from pathcli.training.recipe import Recipe

CHECKPOINT_SECONDS = 30
WARM_UP_STEPS = 100
AVERAGING_STEPS = 200
MOST_LOADERS = 14
SHARED_MEMORY = Path("/dev/shm")

Row = dict[str, Any]
Batch = tuple[Tensor, ...]
Net = TypeVar("Net", bound=nn.Module)


class Task(Dataset[Batch], ABC, Generic[Net]):
    """What a network learns from. Batch k depends on the seed and k alone, so a run can resume."""

    recipe: Recipe
    steps: int
    suits_bfloat16_cpu = True  # not if shapes change: a CPU compiles kernels for each

    @abstractmethod
    def __getitem__(self, step: int) -> Batch: ...

    @abstractmethod
    def losses(self, net: Net, batch: Batch, step: int) -> dict[str, Tensor]:
        """The weighted terms, whose sum is the loss."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the data does."""

    def enter(self, step: int, *nets: Net) -> str:
        """Sets the learning network and its average up for a step's phase, and names it."""
        return ""

    def measure(self, net: Net) -> dict[str, Any]:
        """The fields of config.json that are measured on the trained network."""
        return {}

    def learning_rate(self, parameter_name: str) -> float:
        return self.recipe.learning_rate


class Trainer(Generic[Net]):
    """Holds all that changes in a run. `average` is the network to keep."""

    def __init__(self, net: Net, task: Task[Net], checkpoint: Path) -> None:
        self.net, self.task, self.checkpoint = net.train(), task, checkpoint
        self.device = next(net.parameters()).device
        self.average = copy.deepcopy(net).eval().requires_grad_(False)
        self.optimiser = torch.optim.AdamW(self._parameter_groups(), betas=(0.9, 0.99), fused=True)
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu:
            torch.cuda.set_device(self.device)  # or pinning memory would open the first GPU too
        old_gpu = self.on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.half = torch.float16 if old_gpu else torch.bfloat16
        self.scaler = torch.GradScaler(self.device.type, enabled=old_gpu)
        self.identity = {"recipe": task.recipe.model_dump_json(), "data": task.fingerprint()}
        self.history: list[Row] = []  # a row for each finished step
        if checkpoint.exists():
            self._resume()

    def run(
        self,
        progress: Progress,
        name: str = "training",
        validate: Callable[[], Row] = dict,
        report: Callable[[], object] = dict,
    ) -> Net:
        """`validate` adds to a step's row; `report` is called whenever the run has been saved."""
        total, validations = self.task.steps, self.task.recipe.validations
        loader = DataLoader(
            self.task,
            batch_size=None,
            sampler=range(len(self.history), total),
            # On a CPU a batch takes a small part of its step, and workers would only take cores.
            num_workers=_loaders(self.task[0]) if self.on_gpu else 0,
            pin_memory=self.on_gpu,
        )
        save_at = time.monotonic() + CHECKPOINT_SECONDS
        progress(name, len(self.history), total)
        for batch in loader:
            try:
                row = self._step(batch)
            except torch.OutOfMemoryError as error:
                raise ModelError(f"{self.device} ran out of memory; lower batch_size") from error
            step = row["step"]
            validating = step * validations // total > (step - 1) * validations // total
            self.history.append(row | validate() if validating else row)
            now = time.monotonic()
            if validating or now > save_at:
                self._save()
                report()
                # A large model is saved less often, so that saving stays under 2% of the time.
                save_at = now + max(CHECKPOINT_SECONDS, 50 * (time.monotonic() - now))
            progress(name, step, total)
        return self.average

    def _step(self, batch: Batch) -> Row:
        step, task, net = len(self.history), self.task, self.net
        torch.manual_seed(hash((task.recipe.seed, step)))
        phase = task.enter(step, net, self.average)
        warm_up = min(WARM_UP_STEPS, 1 + task.steps // 10)
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak_lr"] * min((step + 1) / warm_up, 1 - step / task.steps)

        batch = tuple(tensor.to(self.device, non_blocking=True) for tensor in batch)
        mixed = self.on_gpu or (task.suits_bfloat16_cpu and _cpu_has_bfloat16())
        with torch.autocast(self.device.type, self.half, enabled=mixed):
            terms = task.losses(net, batch, step)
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
            torch._foreach_lerp_(_numbers(self.average), _numbers(net), share)
        named = {f"loss_{name}": value for name, value in zip(terms, losses.tolist(), strict=True)}
        return {"step": step + 1, "phase": phase, "loss": sum(named.values()), **named}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.net.named_parameters():
            decay = 0.05 if name.endswith("weight") and parameter.ndim > 1 else 0.0
            groups.setdefault((self.task.learning_rate(name), decay), []).append(parameter)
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
            # Read and written again, so that a setting added since then takes its default.
            recipe = self.task.recipe.model_validate_json(state["recipe"])
            saved = {"recipe": recipe.model_dump_json(), "data": state["data"]}
        except Exception as error:  # a strange archive fails in many ways
            raise UsageError(
                f"{self.checkpoint} is damaged, or from another kind of run; choose another --out"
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


def _cpu_has_bfloat16() -> bool:
    """Without the instructions it is emulated, and many times slower than float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _loaders(batch: Batch) -> int:
    """Batches cross between processes in shared memory, of which a container may have 64 MB."""
    count = min(usable_cores() - 1, MOST_LOADERS)
    if not SHARED_MEMORY.is_dir():
        return count
    each = 4 * sum(tensor.nbytes for tensor in batch)  # two wait, and sizes vary
    return min(count, shutil.disk_usage(SHARED_MEMORY).free // each)


def _numbers(net: nn.Module) -> list[Tensor]:
    """The weights, and batch-norm statistics with them."""
    return [x for x in (*net.parameters(), *net.buffers()) if x.is_floating_point()]
