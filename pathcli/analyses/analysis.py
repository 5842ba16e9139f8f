"""What every analysis is, and all that the runner knows of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pathcli import __version__
from pathcli.errors import UsageError
from pathcli.formats.content import Content
from pathcli.inference.model import Model
from pathcli.inference.stage import Stage
from pathcli.runtime.journal import Journal
from pathcli.survey.survey import Input, Survey, open_survey

Report = dict[str, Any]


class Result(NamedTuple):
    """One slide's. Nuclei are found as `content` is read, so the rest is called after it."""

    content: Content
    report: Callable[[], Report]
    draw_preview: Callable[[Path], None]
    areas: Callable[[], Content]


class Table(NamedTuple):
    """One of a cohort's tables. Its columns are `first`, those by class, then `last`."""

    name: str
    commands: Sequence[str]  # whose reports it lists
    first: Sequence[str]
    by_class: dict[str, Callable[[Report], dict[str, Any]]]  # by the prefix of their names
    last: Sequence[str]
    added: Sequence[str]  # since 0.3.0, so a user may have given a column one of these names
    known_by: set[str]  # a file without these columns is some other table
    per_region: bool = False

    def row(self, report: Report) -> dict[str, Any]:
        first, last = ({k: report.get(k) for k in names} for names in (self.first, self.last))
        by_class = {
            prefix + name: value
            for prefix, values in self.by_class.items()
            for name, value in values(report).items()
        }
        return first | by_class | last


def checks_of(report: Report) -> dict[str, Any]:
    """What the survey found, as two cells of a table."""
    areas = [*report.get("excluded_mm2", {None: None}).values()]
    return {
        "excluded_mm2": None if None in areas else round(sum(areas), 6),
        "warnings": "|".join(warning["kind"] for warning in report.get("warnings", ())),
    }


class Analysis(ABC):
    """A command's options and loaded models."""

    command: ClassVar[str]
    tag: ClassVar[str]  # added to a result's name where other work has taken that
    tables: ClassVar[Sequence[Table]]
    preview_suffix: ClassVar[str] = "preview.png"
    lists_inputs: ClassVar[bool] = False  # whether it has a `listing`

    @property
    @abstractmethod
    def stage(self) -> Stage: ...

    @abstractmethod
    def analyse(self, survey: Survey) -> AbstractContextManager[Result]: ...

    @contextmanager
    def open(self, input: Input, journal: Journal) -> Iterator[Result]:
        with (
            open_survey(input, [*self.stage, *self.models()], journal) as survey,
            self.analyse(survey) as result,
        ):
            yield result

    def models(self) -> Sequence[Model | None]:
        """The one that a report names comes first."""
        return self.stage

    def settings(self, input: Input) -> dict[str, Any]:
        """What decides the result, besides the survey and the models."""
        return {}

    def listing(self, done: Sequence[tuple[Input, Report]]) -> Content:
        """The content of one file for many inputs."""
        raise UsageError(f"{self.command} writes a file for each input; give --out a folder")

    def provenance(self, survey: Survey) -> Report:
        model = self.models()[0] or self.stage.detector
        made_by = {"device": str(model.device), "version": __version__}
        return survey.provenance() | model.provenance() | made_by
