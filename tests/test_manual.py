"""The manual's code runs, and does on DeepSpeed what it does in plain PyTorch."""

import copy
import re

import pytest
import torch
from torch.nn.functional import softplus

import dsdecouple
from tests.branches import routes
from tests.changes.loops import Staged, trained_only
from tests.engines.loops import pair
from tests.harness import manual
from tests.harness.parity import batch, check, check_many, loss_on, make_engine

SETUPS = ["z0", "z2-bf16", "z3"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("page", ["README.md", "docs/gradients.md"])
def test_the_loop_body(page, setup):
    def loop(engine):
        for number in range(4):
            manual.run(
                manual.block_with(page, "engine.backward(loss)"), engine=engine, loss=loss_on(engine, number)
            )

    check(loop, setup, gas=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("page", ["docs/phases.md", "docs/branches.md", "docs/gradients.md"])
def test_the_phases(page, setup):
    code = manual.block_with(page, "for batch")
    check(
        lambda engine: (
            manual.run(code, torch=torch, engine=engine, batches=range(4), loss_of=loss_on) and None
        ),
        setup,
        gas=2,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_several_engines(setup):
    def loop(g, d):
        code = "\n".join(manual.blocks_of("docs/several-engines.md"))
        manual.run(
            f"import torch\n{code}",
            generator=g,
            discriminator=d,
            noise=batch(g, 0),
            real=batch(g, 1),
            softplus=softplus,
        )

    check_many(loop, *pair(setup))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_touching_weights(setup, tmp_path):
    def loop(engine):
        names = {"copy": copy, "torch": torch, "path": tmp_path / "model.pt", "loss_of": loss_on}
        manual.run(manual.block_with("docs/weights.md", "teacher"), engine=engine, batches=range(3), **names)
        return {name: weight.float() for name, weight in torch.load(names["path"]).items()}

    check(loop, setup)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_unfreezing(setup):
    def loop(engine):
        names = {"backbone": engine.module.first, "batches": range(4), "loss_of": loss_on}
        engine.start_phases()
        manual.run(manual.block_with("docs/unfreezing.md", "backbone"), engine=engine, **names)

    check(loop, setup, model=Staged, optimizer=trained_only)


@pytest.mark.ranks(2)
def test_the_error_of_lockstep_and_its_remedy():
    def with_leaf():
        model = routes.Routed(leaves=False)
        manual.run(manual.block_with("docs/branches.md", "set_z3"), model=model, Experts=routes.Experts)
        return model

    dsdecouple.enable("lockstep")
    check(lambda engine: routes.train(engine, [["a", "b"]]), "z3", model=with_leaf)
    with pytest.raises(dsdecouple.DecoupleError) as error:
        routes.train(make_engine("z3", lambda: routes.Routed(leaves=False)), [["a", "b"]])
    assert str(error.value) in (manual.ROOT / "docs/branches.md").read_text().replace("\n", " ")


def test_every_link_leads_somewhere():
    pages = [manual.ROOT / "README.md", *(manual.ROOT / "docs").glob("*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                link
            )
