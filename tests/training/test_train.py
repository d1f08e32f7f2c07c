"""Real optimiser steps on a tiny model, with views of a real collection."""

import asyncio
import json
import math
import resource
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlkernel.cli.config import CONF_DIR, load_config
from rlkernel.cli.main import main
from rlkernel.data.training_record import read_record
from rlkernel.data.views import ExportConfig, export
from rlkernel.data.views.chat import Chat
from rlkernel.errors import UsageError
from rlkernel.grading.http.server import Server, ServerConfig
from rlkernel.policy import GpuTurns, PolicyConfig, open_policy
from rlkernel.problems.structure import fingerprint
from rlkernel.search.replies import extract_kernel
from rlkernel.tracking import WandbConfig
from rlkernel.training.callbacks import Recorder
from rlkernel.training.config import TrainConfig
from rlkernel.training.data import load_data
from rlkernel.training.render import prepare
from rlkernel.training.train import train
from rlkernel.training.trainers import build_trainer, trl_arguments
from rlkernel.types import Prompt, Rules
from tests.collected import PROBLEM, REASONING, collected, kernel
from tests.folders import files_in
from tests.regraded import regraded
from tests.scripted import ScriptedGrader, ScriptedPolicy, rows_of, search
from tests.tiny_model import STRIPPING, tiny_model

QUICK = {"accumulate": 1, "steps": 3, "learning_rate": 1e-3}
BY_HEART = {"tuning": "full", "accumulate": 1, "batch_size": 2, "steps": 80, "learning_rate": 1e-2}


class Lab:
    def __init__(self, run_dir, folder):
        self.run_dir, self.folder, self.rows = run_dir, folder, rows_of(run_dir)
        self.texts = [message["content"] for message in self.rows[0].messages] + [row.reply for row in self.rows]
        self.model = tiny_model(folder / "tiny", self.texts)

    def view(self, name, **settings):
        out = self.folder / "-".join([name, *settings.values()])
        if not out.exists():
            export(ExportConfig(run_dir=self.run_dir, view=name, out=out, **settings))
        return str(out)

    def config(self, view, out, **settings):
        return TrainConfig(**{"model": self.model, "data": self.view(view), "out": out} | QUICK | settings)

    def undecided(self):
        """A model that has learnt the right kernel and the wrong one alike."""
        out = self.folder / "undecided"
        both = pq.read_table(Path(self.view("kto"), "train.parquet")).drop_columns("label")
        (data := self.folder / "both").mkdir(exist_ok=True)
        pq.write_table(both, data / "train.parquet")
        train(self.config("sft", out, data=str(data), **BY_HEART))
        return str(out)

    async def sample(self, model, **settings):
        config = PolicyConfig(name="transformers", model=str(model), **{"max_tokens": 40} | settings)
        async with open_policy(config, self.folder, GpuTurns.without_timing()) as policy:
            return await policy.complete(Prompt("one", "kernel", self.rows[0].messages))


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, grader):
    return Lab(await collected(tmp_path_factory, grader), tmp_path_factory.mktemp("lab"))


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def has_moved(folder):
    """LoRA's B matrices begin at zero."""
    return any(value.any() for name, value in weights(folder).items() if "lora_B" in name)


async def test_sft_teaches_the_winner_to_a_policy(lab, tmp_path, capsys):
    overrides = [f"{key}={value}" for key, value in BY_HEART.items()]
    assert main(["train", f"model={lab.model}", f"data={lab.view('sft')}", f"out={tmp_path}", *overrides]) == 0
    assert "80 steps of sft, on 1 row (" in capsys.readouterr().out
    assert extract_kernel((await lab.sample(lab.model, temperature=0)).text) is None
    reply = await lab.sample(tmp_path, temperature=0)
    assert (extract_kernel(reply.text), reply.finish) == (kernel("cpp", right=True), "stop")
    seen = {"id": "scale", "hash": PROBLEM.hash, "fingerprint": fingerprint(PROBLEM.source)}
    for folder in (tmp_path, tmp_path / "checkpoint-50"):
        record = json.loads((folder / "training_record.json").read_text())
        assert (record["base_model"], record["method"], record["problems"]) == ("tiny", "sft", [seen])


@pytest.mark.parametrize(("view", "tuning"), [("dpo", "lora"), ("dpo", "full"), ("kto", "lora")])
async def test_preferences_widen_the_margin(lab, tmp_path, view, tuning):
    stage = train(lab.config(view, tmp_path, tuning=tuning, batch_size=2)).stages[-1]
    assert (stage.method, stage.steps) == (view, 3)
    assert stage.metrics["rewards/margins"] > 0
    assert (await lab.sample(tmp_path, max_tokens=3)).completion_tokens


def test_qlora_takes_steps(lab, tmp_path):
    pytest.importorskip("bitsandbytes")
    train(lab.config("sft", tmp_path, tuning="qlora"))
    assert has_moved(tmp_path)


async def check_grpo(lab, out, grader_settings):
    settings = {"batch_size": 8, "steps": 2, "grpo": {"reply_tokens": 40}, "grader": grader_settings}
    config = lab.config("grpo", out, model=lab.undecided(), **settings)
    record = await asyncio.to_thread(train, config)
    log = json.loads((out / "checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert max(step["status/ok"] for step in log) > 0
    assert max(step["status/wrong"] for step in log) > 0
    assert all(math.isfinite(step["grad_norm"]) for step in log)
    rollouts = rows_of(out / "rollouts")
    for number, step in enumerate(log):
        rewards = [row.reward for row in rollouts if row.policy_version.endswith(f"-step-{number}")]
        assert (len(rewards), sum(rewards) / 8) == (8, pytest.approx(step["reward"]))
    assert {(row.problem_id, row.problem_origin) for row in rollouts} == {("scale", "rlkernel")}
    assert has_moved(out)
    assert [stage.method for stage in record.stages] == ["sft", "grpo"]
    assert (await lab.sample(out, temperature=0)).finish == "stop"


async def test_grpo_starts_a_grader_of_its_own(lab, tmp_path, cache_dir):
    await check_grpo(lab, tmp_path, {"cache_dir": cache_dir})


@pytest.mark.parametrize("backend", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_grpo_takes_steps_on_a_servers_rewards(tmp_path_factory, tmp_path, grader, backend):
    lab = Lab(await collected(tmp_path_factory, grader, backend), tmp_path)
    async with Server(grader, ServerConfig(port=0, grace_s=0), Rules()) as server:
        await check_grpo(lab, tmp_path / "out", {"url": server.url})


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["sft", "dpo", "kto"])
async def test_each_trainer_takes_steps_on_the_card(tmp_path_factory, tmp_path, grader, view):
    lab = Lab(await collected(tmp_path_factory, grader, "cuda"), tmp_path)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    train(lab.config(view, tmp_path / "out", batch_size=2))
    assert torch.cuda.max_memory_allocated() > held
    assert has_moved(tmp_path / "out")
    assert (await lab.sample(tmp_path / "out", max_tokens=3)).completion_tokens


def test_the_loss_covers_the_reasoning_and_not_the_prompt(lab, tmp_path):
    model = tiny_model(tmp_path / "model", lab.texts, STRIPPING)
    config = lab.config("sft", tmp_path / "out", model=model, data=lab.view("sft", reasoning="keep"))
    chat = Chat.of_model(model)
    data = prepare(load_data(config), chat, 1000, config)
    parts = {"args": trl_arguments(config, "sft"), "train_dataset": data.rows, "processing_class": chat.tokenizer}
    trainer = build_trainer("sft", config, None, model=AutoModelForCausalLM.from_pretrained(model), **parts)
    (row,) = trainer.train_dataset
    learnt = [label for label in row["labels"] if label >= 0]
    assert chat.tokenizer.decode(learnt) == f"{REASONING}\n</think>\n\n{lab.rows[0].reply}<|end|>"
    sent = chat.tokenizer.apply_chat_template(lab.rows[0].messages, add_generation_prompt=True)["input_ids"]
    assert row["input_ids"] == sent + learnt
    assert data.tokens == len(row["input_ids"])


def test_a_long_row_is_refused_or_dropped_but_never_cut(lab, tmp_path):
    short = train(lab.config("sft", tmp_path / "short", steps=1)).stages[-1].tokens
    settings = {"data": [lab.view("sft"), lab.view("sft", reasoning="keep")], "max_tokens": short, "steps": 1}
    with pytest.raises(UsageError, match=f"1 of 2 rows are over {short} tokens"):
        train(lab.config("sft", tmp_path / "out", **settings))
    assert not (tmp_path / "out").exists()
    stage = train(lab.config("sft", tmp_path / "out", too_long="drop", **settings)).stages[-1]
    assert (stage.rows, stage.rows_too_long, stage.metrics["num_tokens"]) == (1, 1, short)


def test_a_stopped_run_resumes_to_the_same_weights(lab, tmp_path, monkeypatch):
    config = lab.config("dpo", tmp_path / "stopped", steps=4, save_steps=1, wandb={"project": "p", "mode": "offline"})
    train(lab.config("dpo", tmp_path / "whole", steps=4))
    on_save, saves = Recorder.on_save, []

    def stop_in_the_third_save(self, args, state, *rest, **more):
        saves.append(state.global_step)
        if len(saves) == 3:
            raise KeyboardInterrupt
        on_save(self, args, state, *rest, **more)

    monkeypatch.setattr(Recorder, "on_save", stop_in_the_third_save)
    with pytest.raises(KeyboardInterrupt):
        train(config)
    with pytest.raises(UsageError, match="trained with seed=0"):
        train(config.model_copy(update={"seed": 1}))
    assert train(config) == train(config)
    assert saves == [1, 2, 3, 3, 4]
    (config.out / "training_record.json").unlink()  # as if stopped between the last step and the end
    assert train(config).stages[-1].steps == 4
    torch.testing.assert_close(weights(config.out), weights(tmp_path / "whole"))
    logs = list(config.out.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert sum(b"rewards/margins" in log.read_bytes() for log in logs) == 2
    assert train(config.model_copy(update={"steps": 5, "wandb": WandbConfig()})).stages[-1].steps == 5
    with pytest.raises(UsageError, match="has taken 5 steps"):
        train(config)


def test_the_first_step_of_an_extended_run_learns(lab, tmp_path):
    train(lab.config("sft", tmp_path, steps=2, learning_rate=0.03))
    before = {name: tensor.clone() for name, tensor in weights(tmp_path).items()}
    stage = train(lab.config("sft", tmp_path, steps=3, learning_rate=0.03)).stages[-1]
    assert stage.metrics["learning_rate"] == pytest.approx(0.01)
    assert not any(torch.equal(before[name], tensor) for name, tensor in weights(tmp_path).items())


@pytest.mark.parametrize("lost", [["checkpoint-2"], ["checkpoint-1", "checkpoint-2"]])
def test_a_finished_model_whose_checkpoint_is_gone_is_never_trained_over(lab, tmp_path, lost):
    record = train(config := lab.config("sft", tmp_path, steps=2, save_steps=1))
    for name in lost:
        shutil.rmtree(tmp_path / name)
    before = files_in(tmp_path)
    assert train(config) == record
    for steps in (1, 3):
        with pytest.raises(UsageError, match="holds a finished model"):
            train(config.model_copy(update={"steps": steps}))
    assert files_in(tmp_path) == before


def test_weights_without_their_record_are_never_trained_over(lab, tmp_path):
    train(lab.config("sft", tmp_path, steps=1))
    shutil.rmtree(tmp_path / "checkpoint-1")
    (tmp_path / "training_record.json").unlink()
    with pytest.raises(UsageError, match="holds a finished model"):
        train(lab.config("sft", tmp_path, steps=1, seed=1))


def test_more_steps_leave_the_users_files_alone(lab, tmp_path):
    train(lab.config("sft", tmp_path, steps=1))
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-1-best")
    (tmp_path / "ref").mkdir()
    mine = dict.fromkeys(("README.md", "chat_template.jinja", "ref/notes.txt"), b"mine")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    train(lab.config("sft", tmp_path, steps=4, save_steps=1))
    assert mine.items() <= files_in(tmp_path).items()
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{n}" for n in ("1-best", 3, 4)}


@pytest.mark.parametrize("saves", ["steps", "no"])
def test_a_full_disk_is_one_line_and_keeps_the_finished_model(lab, tmp_path, monkeypatch, capsys, saves):
    keys = [f"model={lab.model}", f"data={lab.view('sft')}", f"out={tmp_path}", "accumulate=1", "save_steps=1"]
    assert main(["train", *keys, "steps=1"]) == 0
    before, limits = files_in(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(self, args, state, control, **_):
        control.should_save = saves == "steps"
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["adapter_model.safetensors"]) // 2, limits[1]))

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "on_step_end", fill_the_disk)
        patch.setattr(Recorder, "on_epoch_end", fill_the_disk)
        try:
            assert main(["train", *keys, "steps=2"]) == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write to {tmp_path}" in capsys.readouterr().err.splitlines()[-1]
    assert before.items() <= files_in(tmp_path).items()
    assert main(["train", *keys, "steps=2"]) == 0


async def test_a_stale_view_is_not_trained_on_but_its_finished_model_stays(lab, tmp_path):
    await search(tmp_path / "run", ScriptedPolicy(), ScriptedGrader(), rounds=1, brief=True)
    export(ExportConfig(run_dir=tmp_path / "run", out=tmp_path / "view"))
    record = train(config := lab.config("sft", tmp_path / "first", data=str(tmp_path / "view"), steps=1))
    await regraded(tmp_path / "run", ScriptedGrader(override=lambda code: "cheat"))
    with pytest.raises(UsageError, match="is stale"):
        train(config.model_copy(update={"out": tmp_path / "second"}))
    assert not (tmp_path / "second").exists()
    assert train(config) == record


def test_a_view_of_the_first_version_trains(lab, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "stored/v1/run", tmp_path / "run")
    model = tiny_model(tmp_path / "model", [message["content"] for row in rows_of(run) for message in row.messages])
    config = lab.config("sft", tmp_path / "out", model=model, data=str(run / "views/sft_repair"), steps=1)
    assert train(config).stages[-1].rows == 2


def test_a_second_run_cannot_write_to_the_folder_of_one_that_is_going(lab, tmp_path, monkeypatch):
    config, on_save, refused = lab.config("sft", tmp_path, steps=1), Recorder.on_save, []

    def begin_another(*args, **more):
        with pytest.raises(UsageError, match="is in use") as refusal:
            train(config.model_copy(update={"seed": 1}))
        refused.append(refusal)
        on_save(*args, **more)

    monkeypatch.setattr(Recorder, "on_save", begin_another)
    record = train(config)
    assert refused
    assert train(config) == record


async def test_the_record_grows_over_checkpoints(lab, tmp_path):
    await search(tmp_path / "run", ScriptedPolicy(), ScriptedGrader(), rounds=1, brief=True)
    export(ExportConfig(run_dir=tmp_path / "run", out=tmp_path / "view"))
    train(lab.config("sft", tmp_path / "first", data=str(tmp_path / "view")))
    train(lab.config("dpo", tmp_path / "second", model=str(tmp_path / "first")))
    shutil.rmtree(tmp_path / "first")
    assert (await lab.sample(tmp_path / "second", max_tokens=3)).model == "tiny+second"
    train(lab.config("sft", tmp_path / "third", model=str(tmp_path / "second"), tuning="full"))
    record = read_record(tmp_path / "third")
    assert ([problem.id for problem in record.problems], record.base_model) == (["a", "scale"], "tiny")
    assert [stage.method for stage in record.stages] == ["sft", "dpo", "sft"]
    assert weights(tmp_path / "third").keys() == weights(lab.model).keys()


@pytest.mark.parametrize(
    ("view", "override", "complaint"),
    [
        ("sft", "method=dpo", "is a view for method=sft"),
        ("sft", "data=nowhere", "no such folder"),
        ("sft", "model=./nowhere", "no model folder"),
        ("sft", "model=checkpoints/nowhere", "no model folder"),
        ("sft", f"data={Path(__file__).parents[2] / 'datasets/example'}", "is a run, not a view"),
        ("sft", "max_tokens=20", "raise max_tokens, or export with max_tokens=20 tokenizer=MODEL"),
        ("sft", "trl.max_length=10", "cannot be set"),
        ("sft", "trl.hub_token=x", "rlkernel push model="),
        ("sft", "trl.wieght_decay=1", "unknown key trl.wieght_decay"),
        ("sft", "grpo.generations=4", "no effect"),
        ("kto", "batch_size=1", "batch_size=2"),
        ("grpo", "grpo.reply_tokens=5000", "a longer context, or lower grpo.reply_tokens"),
        ("grpo", "accumulate=3", "TRL refuses"),
        ("verl", "seed=0", "not a view to train on"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_folder(lab, tmp_path, capsys, view, override, complaint):
    assert main(["train", f"model={lab.model}", f"data={lab.view(view)}", f"out={tmp_path / 'out'}", override]) == 2
    assert complaint in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("recipe", "cards"), [("eight_cards_sft", 8), ("eight_cards_grpo", 4)])
def test_trl_and_accelerate_accept_the_recipes(recipe, cards):
    config = load_config(TrainConfig, [f"recipe={recipe}", "data=view"])
    on_one_card = config.model_copy(update={"accumulate": config.accumulate * cards})
    assert trl_arguments(on_one_card, config.method).learning_rate == config.learning_rate
    assert load_config_from_file(str(CONF_DIR / "accelerate/fsdp.yaml")).distributed_type == "FSDP"
