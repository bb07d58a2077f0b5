"""What the trainer owes a CUDA graph, without a GPU."""

from functools import partial

from commands import column, train
from tachyvox.engine.trainer import SupervisedTrainer


class RunsOnce:
    """Like a graph, it runs no Python after its first pass."""

    holds_gradients = True

    def __init__(self, run):
        self.run, self.loss = run, None

    def __call__(self, inputs, target):
        if self.loss is None:
            self.loss = self.run(inputs, target)
        return self.loss


def test_training_goes_on_when_a_pass_is_only_replayed(data, tmp_path, monkeypatch):
    def replay_passes(trainer):
        trainer._replay = RunsOnce(partial(trainer._learn, trainer.loader.deal.batch_size, True))

    monkeypatch.setattr(SupervisedTrainer, "tune_device", replay_passes)
    assert column(train(data, tmp_path / "run") / "history.csv", "step") == [3, 6]
