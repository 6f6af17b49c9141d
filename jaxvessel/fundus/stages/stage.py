"""What a stage declares, and what the stages of one photograph share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any

from jaxvessel.archive import Column
from jaxvessel.models import Model
from jaxvessel.report import Layer, Ring

if TYPE_CHECKING:  # they load Numba, which the driver of a run does without
    from jaxvessel.fundus.frame import Frame
    from jaxvessel.fundus.segment import Segmenter


@dataclass(eq=False)
class Eye:
    """One photograph, and all that the stages so far have learnt of it.

    Attributes:
        frame: Its field of view at the working size.
        segmenters: The loaded models, by their keys in `Stage.models`.
        content: Its file, if it came from an archive.
        fields: The other cells of its row in a list.
        decimal_comma: Whether that list writes decimals with a comma.
        found: What stages leave for later ones, such as "vessels" and "disc".
        row: The values of the columns so far.
        predictions: What `predict` has kept. A corrected copy of the eye shares it.
    """

    frame: "Frame"
    segmenters: Mapping[str, "Segmenter"]
    content: bytes = b""
    fields: Mapping[str, str] = field(default_factory=dict)
    decimal_comma: bool = False
    found: dict[str, Any] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)
    predictions: dict[Hashable, Any] = field(default_factory=dict)

    def predict(self, key: Hashable, run_network: Callable[[], Any]) -> Any:
        """Return a network's result on this photograph, which is computed once for each key."""
        if key not in self.predictions:
            self.predictions[key] = run_network()
        return self.predictions[key]


@dataclass(frozen=True)
class Stage:
    """One step, and what it adds to an output folder. It is pickled to reach the workers.

    Attributes:
        run: Adds to an eye's `found` and `row`. It may read what earlier stages added.
        columns: The columns that it fills. One that an earlier stage declares stays that one's.
        files: By folder, a function that encodes FOLDER/NAME.png once every stage has run.
        layers: How the report draws those files.
        rings: What the report draws from the columns.
        legend: Tells the report's reader what the colours mean.
        models: The models that it needs. Each key also names the checksum among the settings.
        settings: All else that shapes its results, as JSON values.
        correctable: The folders, of any stage, whose edited pictures are to be measured.
    """

    run: Callable[[Eye], None] | None = None
    columns: Sequence[Column] = ()
    files: Mapping[str, Callable[[Eye], bytes]] = field(default_factory=dict)
    layers: Sequence[Layer] = ()
    models: Mapping[str, Model] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    correctable: Sequence[str] = ()
    rings: Sequence[Ring] = ()
    legend: str = ""


def once_per_eye(function: Callable[[Eye], Any]) -> Callable[[Eye], Any]:
    """Keep a function's result in `Eye.found`, for all the stages and files that need it."""

    @wraps(function)
    def remembered(eye: Eye) -> Any:
        if function.__name__ not in eye.found:
            eye.found[function.__name__] = function(eye)
        return eye.found[function.__name__]

    return remembered


def load_segmenters(stages: Sequence[Stage], **engine_options: Any) -> dict[str, "Segmenter"]:
    """Load the models of these stages onto the devices, and return them by their keys."""
    from jaxvessel.fundus.segment import Segmenter

    models = (item for stage in stages for item in stage.models.items())
    return {key: Segmenter(model, **engine_options) for key, model in models}


def run_stages(stages: Sequence[Stage], eye: Eye) -> None:
    """Take an eye through the stages in order."""
    for stage in stages:
        if stage.run:
            stage.run(eye)
