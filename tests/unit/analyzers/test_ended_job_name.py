"""The name of a job whose ranks have ended, while its launcher is still there."""

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from support.samples import Player, job, rank


@pytest.mark.parametrize("ranks", [1, 8])
def test_it_is_named_by_its_script_and_not_by_its_launcher(ranks):
    training = job(*(rank(70 + number, rank=number, name="train.py") for number in range(ranks)))
    ending = job(rank(60, name="torchrun"))
    player, builder = Player(), AnswerBuilder(whole=True)
    for sample in (*[training] * 10, ending):
        (one,) = sample.jobs
        builder.add(player.play(1, replace(sample, jobs=(replace(one, name=one.ranks[0].name),))).engine)
    assert [one.name for one in builder.answer(player.engine, {}, 0).signals.jobs] == ["train.py"]
