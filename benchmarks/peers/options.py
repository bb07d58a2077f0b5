"""What decides how long the benchmark takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    repeats: int = 3
    long_repeats: int = 1  # of the trials that take minutes: the zoo's recipe, nnU-Net, tachyvox's longer budget
    budgets: tuple[float, ...] = (5, 10, 20)  # tachyvox's seconds of training, besides the two marks
    marks: tuple[float, float] = (60, 300)  # seconds of training at which Dice is compared
    goal: float = 0.83
    limit: float = 900  # seconds of training after which a peer is stopped
    shape: tuple[int, int, int] = (320, 320, 256)  # of the generated scans
    sizes: tuple[int, int] = (4, 12)  # patches: how many scans; memory is compared between the two
    seconds: float = 2  # for which each rate is taken
    start_scans: int = 100
    epochs: int = 2  # steps: the length of each run
    steps_per_epoch: int | None = None
    slices: int = 300  # inference: of the 512×512 CT
    ct_steps: int = 400  # inference: the model's training
