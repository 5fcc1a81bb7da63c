"""`quench run` against a real server: refusals, failures and cancels."""

import signal
import sys
import threading
import time

import pytest

from comfyui_quench import QuenchError, job_workflow
from support.diffusers_families import tiny
from support.host import require_host
from support.jobs import EULER, QUICK, REPO, command, config_file, history, start
from support.server import running


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"width": 4104}, "width of 4104 exceeds max_width, 4096"),
        ({}, {"seconds": 60}, "frame count of 1440 exceeds max_num_frames"),
        ({"model_path": "tiny_flx.safetensors"}, {}, "Did you mean tiny_flux.safetensors"),
        ({"model_path": "no--such/model"}, {}, "add --download"),
        ({"model_path": f"{REPO}/vae"}, {}, "neither a path on this machine nor in the server's"),
        ({"sampler_name": "eular"}, {}, r"refused the workflow.\nKSampler: .*sampler_name: 'eular'"),
        ({}, {"conditioning": "absent.safetensors"}, "not in the input or output folder"),
        ({}, {"conditioning": "../server.log"}, "Use a relative name without"),
    ],
)
def test_what_cannot_work_is_refused_before_it_runs(server, job, fields, options, message):
    before = history(server)
    with pytest.raises(QuenchError, match=message):
        job(fields, **options)
    assert history(server) == before and not any(server.request("/queue").values())


def test_models_that_need_more_than_text_are_refused(job, models, saved):
    tiny("wan_image").save_pretrained(models / "i2v")
    with pytest.raises(QuenchError, match="starts from a picture"):
        job(saved | {"model_path": "i2v"})


def test_a_node_error_ends_the_command(server, models, saved, tmp_path):
    """The small Flux takes wider text than was saved."""
    config = config_file(tmp_path, saved | {"model_path": "tiny_flux.safetensors"})
    status, out, err = command(config, "--server", server.url, "--quiet", cwd=tmp_path)
    assert (status, out) == (1, "") and err.startswith("quench run: Node KSampler failed: RuntimeError: mat1")
    assert "Traceback" not in err and not list(tmp_path.rglob("*.latent"))


def test_a_result_that_cannot_be_written_is_not_lost(server, job, saved, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "latents").write_text("a file, where a folder is needed")
    with pytest.raises(QuenchError, match=r"cannot be written.*\nThe job finished, and its result is quench-run/") as e:
        job(saved)
    assert (server.base / "output" / str(e.value).split("result is ")[1].split()[0]).is_file()


def endless(server, saved):
    return job_workflow(QUICK | saved | EULER, server=server.url, num_inference_steps=10000, size="256x256")


def wait_for(process, text):
    seen = ""
    while text not in seen:
        line = process.stderr.readline()
        assert line, seen
        seen += line


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_cancels_our_job_and_no_other(server, models, saved, tmp_path):
    def queued():
        return {name: [item[1] for item in items] for name, items in server.request("/queue").items()}

    arguments = config_file(tmp_path, saved | EULER), "--server", server.url, "--steps", 10000, "--size", "256x256"
    theirs = server.queue(endless(server, saved))
    try:
        wait_for(ours := start(*arguments, cwd=tmp_path), "Waiting behind 1")
        ours.send_signal(signal.SIGTERM)
        assert "is cancelled" in ours.communicate()[1] and ours.returncode == 130
        assert queued() == {"queue_running": [theirs], "queue_pending": []}
    finally:
        server.request(f"/api/jobs/{theirs}/cancel", {})
    wait_for(ours := start(*arguments, cwd=tmp_path), "Sampling")
    (started,) = queued()["queue_running"]
    theirs = server.queue(job_workflow(QUICK | saved, server=server.url))
    ours.send_signal(signal.SIGINT)
    out, err = ours.communicate()
    assert (ours.returncode, out) == (130, "") and f"Job {started} is cancelled" in err and "Traceback" not in err
    assert server.wait(theirs)["save"]["latents"]
    assert server.request(f"/history/{started}")[started]["status"]["messages"][-1][0] == "execution_interrupted"


@pytest.mark.parametrize(("behind", "message"), [(False, "cancelled on the server"), (True, "removed from the")])
def test_a_job_that_someone_else_cancels(server, job, saved, behind, message):
    other = server.queue(endless(server, saved)) if behind else None

    def cancel(stage, done, total):
        if stage.startswith("Waiting" if behind else "Sampling"):
            server.request(*(("/queue", {"clear": True}) if behind else ("/interrupt", {})))

    try:
        with pytest.raises(QuenchError, match=message):
            job(saved | EULER, num_inference_steps=10000, progress=cancel)
    finally:
        server.request(f"/api/jobs/{other}/cancel", {})
    deadline = time.monotonic() + 60
    while any(server.request("/queue").values()):
        assert time.monotonic() < deadline
    assert not any(thread.name == "quench-client" for thread in threading.enumerate())


@pytest.mark.slow
def test_a_server_that_dies_during_the_job(models, saved, tmp_path):
    config = config_file(tmp_path, saved | EULER | {"model_path": str(models / REPO)})
    with running(require_host(), tmp_path) as doomed:
        wait_for(ours := start(config, "--server", doomed.url, "--steps", 10000, cwd=tmp_path), "Sampling")
    err = ours.communicate()[1]
    assert ours.returncode == 1 and "stopped answering during the job" in err and "Traceback" not in err
    assert "could not be cancelled, and may still be running" in err
