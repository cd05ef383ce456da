"""What users call, as new processes, on a small input and on one about ten times as large.

It downloads pythia-14m and SmolLM2-135M-Instruct before it times anything. The page needs Chromium
and playwright, and the baseline of `data prepare` needs `datasets`.
"""

import asyncio
import compileall
import json
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks import report
from benchmarks.commands_process import Row, run, started
from benchmarks.commands_public import public_run
from node.monitor.running import ask_status, listings
from node.owner.public import locate_model
from node.system.home import Home
from tests.rig.forks import ROOT

MODELS = ("EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct")


def model_folder(is_large: bool) -> Path:
    return locate_model(MODELS[is_large], ["*.json", "merges.txt", "model.safetensors"])


def passages(length: int) -> Iterator[str]:
    """Of the standard library's source."""
    library = Path(sysconfig.get_path("stdlib"))
    while True:
        for path in sorted(each for each in library.rglob("*.py") if "-packages" not in str(each)):
            text = path.read_text(errors="ignore").replace("\0", "")
            yield from (text[at : at + length] for at in range(0, len(text) - length, length))


def write_texts(path: Path, count: int) -> Path:
    lines = (json.dumps({"text": text}) + "\n" for text in islice(passages(2000), count))
    path.write_text("".join(lines))
    return path


def write_chats(path: Path, count: int) -> Path:
    """With one to three answers each."""
    said = passages(300)
    turns = (("user", "assistant") * (1 + number % 3) for number in range(count))
    chats = ([{"role": role, "content": next(said)} for role in roles] for roles in turns)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


async def helping(is_large: bool, folder: Path) -> list[Row]:
    words = ["run", "--help"] if is_large else ["--help"]
    return [await run("`--help`", f"`node {' '.join(words)}`", "node", *words)]


async def planning(is_large: bool, folder: Path) -> list[Row]:
    """Qwen2's shapes, which no preset has."""
    width, layers, miners = (3584, 28, 200) if is_large else (1024, 24, 20)
    config = {"model_type": "qwen2", "hidden_size": width, "intermediate_size": 5 * width}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 16, "num_key_value_heads": 4}
    (path := folder / "config.json").write_text(json.dumps(config))
    size = "7.4B" if is_large else "0.75B"
    flags = "--miners", miners, "--gpu", "h100", "--gpus-per-miner", 8 if is_large else 1
    return [
        await run("`inspect`", f"{size} parameters", "node", "inspect", path),
        await run("`plan`", f"{size}, {miners} miners", "node", "plan", path, *flags),
    ]


async def preparing(kind: str, is_large: bool, folder: Path) -> list[Row]:
    write, tokenizer = write_chats if kind == "chats" else write_texts, model_folder(True)
    data = write(folder / "data.jsonl", count := 10_000 if is_large else 1000)
    given = f"{count:,} records, {data.stat().st_size / 1e6:.0f} MB"
    flags = "--tokenizer", tokenizer, "--out", folder / "out"
    return [
        await run(f"`data prepare`, {kind}", given, "node", "data", "prepare", data, *flags),
        await run(f"`datasets.map`, {kind}", given, "map_dataset", data, tokenizer),
    ]


async def hosting(is_large: bool, folder: Path) -> list[Row]:
    """The guest starts when the host prints its invitation."""
    given, guest = f"LoRA on {'135M' if is_large else '14M'}", Home(folder / "guest")
    data, home = write_texts(folder / "data.jsonl", 50), ("--home", folder / "host")
    flags = "--model", model_folder(is_large), "--data", data, "--lora", 8, "--invite", "ada"
    async with started("node", "host", *flags, *home) as host:
        command = (await host.line("node run .*")).split()
        rows = [host.row("`host`, to its invitation", given)]
        async with started(*command, "--no-inbound", "--home", guest.root) as miner:
            await miner.until(partial(asyncio.to_thread, _has_stepped, guest))
            rows.append(host.row("`host`, to the first step", given))
            rows.append(miner.row("`run --join`, to the first step", given))
    return [*rows, await run("`download`", given, "node", "download", "--out", folder / "m", *home)]


def _has_stepped(home: Home) -> bool:
    return any((ask_status(each) or {}).get("steps") for each in listings(home.running))


async def watching(is_large: bool, folder: Path) -> list[Row]:
    from playwright.async_api import async_playwright

    peers, rounds = (1024, 10_000) if is_large else (102, 1000)
    given = f"{peers:,} peers, {rounds:,} rounds"
    async with public_run(folder, peers, rounds) as (flags, hub), async_playwright() as driver:
        rows = [await run("`explain`", given, "node", "explain", peers - 1, *flags, **hub)]
        browser = await driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        async with started("node", "dashboard", *flags, **hub) as server:
            url = await server.line(r"http://\S+")
            rows.append(server.row("`dashboard`, to its address", given))
            server.began = time.monotonic()
            await page.goto(url)
            await page.wait_for_selector(f'[data-round="{rounds}"]')
            rows.append(server.row("the page, first visit", given))
            while (await (await page.request.get(f"{url}/api/now")).json())["judged"] < rounds:
                await asyncio.sleep(0.1)
            server.began = time.monotonic()
            await page.reload()
            await page.wait_for_selector(f'[data-round="{rounds}"]')
            rows.append(server.row("the page, reloaded", given))
            server.began = time.monotonic()
            await page.fill("#search", str(peers - 1))
            await page.wait_for_selector("#found:not(:empty)")
            rows.append(server.row("the page, a search", given))
    return rows


async def stepping(is_large: bool, folder: Path) -> list[Row]:
    layers, spec = 40 if is_large else 4, folder / "run.yaml"
    await run("", "", "write_spec", layers, spec)
    flags = "--run", spec, "--invite", "ada", "--home", folder / "host"
    async with started("node", "host", *flags) as host:
        invitation = (await host.line("node run .*")).split()[-1]
        async with started("time_steps", layers, invitation, folder / "guest") as member:
            inside, whole = map(float, (await member.line(r"^\S+ \S+$")).split())
            given = f"{layers / 4:.0f}M parameters, steps of {1000 * whole:.0f} ms"
            return [member.row("`api.step`, mean", given) | {"seconds": inside}]


CASES: dict[str, Callable[[bool, Path], Awaitable[list[Row]]]] = {
    "help": helping,
    "plan": planning,
    "text": partial(preparing, "text"),
    "chats": partial(preparing, "chats"),
    "host": hosting,
    "page": watching,
    "step": stepping,
}


def measure(case: str, is_large: bool) -> list[Row]:
    async def in_folder() -> list[Row]:
        with tempfile.TemporaryDirectory() as folder:
            return await CASES[case](is_large, Path(folder))

    return asyncio.run(in_folder())


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = flags.parse_args()
    for package in ("node", "protocol", "validator"):  # as an installation does
        compileall.compile_dir(ROOT / package, quiet=1)
    cache, rows = report.Cache("commands", args.fresh), []
    for case in args.cases:
        for is_large in (False,) if args.quick else (False, True):
            rows += cache.get([case, is_large], partial(measure, case, is_large))
    report.publish("commands", {"Wall time, and the main process's peak memory": rows}, args)


if __name__ == "__main__":
    main()
