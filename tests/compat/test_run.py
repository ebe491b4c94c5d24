"""`sparse3d run`, as a user's shell starts it."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from sparse3d_shared._cli import command
from support.processes import child_environment

pytestmark = pytest.mark.slow
CONSOLE = "-c", "import sys; from sparse3d_shared._cli.command import *; sys.exit(console_script())"


@pytest.fixture
def python(tmp_path):
    """Writes the files, and runs Python among them."""

    def start(*arguments, files=(), **variables):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        environment = child_environment(**variables)
        environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path / 'site'}"
        options = {"capture_output": True, "text": True, "timeout": 300}
        return subprocess.run(
            [sys.executable, *arguments], env=environment, cwd=tmp_path, **options
        )

    return start


@pytest.mark.parametrize("program", [["jobs/job.py"], ["-m", "jobs.job"]])
def test_a_program_sees_what_python_would_show_it(python, program):
    script = """
        import importlib.util, pickle, sys, sitecustomize
        class Own: pass
        assert type(pickle.loads(pickle.dumps(Own()))) is Own
        importlib.util.find_spec("spconv")
        print(__name__, __file__, sys.argv, sys.path, sitecustomize.MINE, sys.flags.optimize)
        print(list({"numpy", "torch"} & set(sys.modules)), sys.stdout.write_through)
        sys.exit(7) if "exit" in sys.argv else 1 / 0
    """
    files = {"jobs/job.py": script, "site/sitecustomize.py": "MINE = 'kept'"}
    for arguments, status in (["--device", "x", "-h", "--", "exit"], 7), ([], 1):
        plain = python("-u", "-O", *program, *arguments, files=files)
        ours = python("-u", "-O", *CONSOLE, "run", "--device=cpu", *program, *arguments)
        assert (ours.returncode, ours.stdout, ours.stderr) == (status, plain.stdout, plain.stderr)
        assert "kept 1\n[] True" in ours.stdout


def test_workers_get_adapters_and_redirection(python):
    script = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import importlib.metadata
        assert importlib.metadata.version("spconv") == "2.3.8"
        import torch, spconv.pytorch as spconv
        from trellis.modules import sparse

        def probe(rows):
            return spconv.SubMConv3d(1, 1, 3).cuda().__module__, torch.get_num_threads()

        if __name__ == "__main__":
            for context in ("fork", "spawn"):
                options = dict(num_workers=1, collate_fn=probe, multiprocessing_context=context)
                print(*next(iter(torch.utils.data.DataLoader([0], **options))))
    """
    done = python(*CONSOLE, "run", "--device", "cpu", "job.py", files={"job.py": script})
    assert done.stdout == "sparse3d.compat.spconv 1\n" * 2, done.stderr
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("sparse3d")]
    assert line.startswith("sparse3d: replaced spconv, ")
    assert line.endswith("parts of trellis; redirected CUDA to cpu")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_ranks_that_ask_for_nccl_share_their_gradients(python, tmp_path):
    script = """
        import os, sys, torch, torch.distributed as dist

        def check_batch_norm(rank, rows, **options):
            torch.manual_seed(0)
            x, grad = torch.randn(2, 5, 3, 2).double() * 3 + 1
            whole = torch.nn.BatchNorm1d(3, **options).double()
            part = torch.nn.SyncBatchNorm(3, **options).double().cuda()
            for layer in whole, part:
                layer.weight.data.fill_(2), layer.bias.data.fill_(1)
            model = torch.nn.parallel.DistributedDataParallel(part, [rank])
            mine = x[rows].clone().requires_grad_()
            (expected := whole(x.requires_grad_())).backward(grad)
            (out := model(mine)).backward(grad[rows])
            torch.testing.assert_close(
                (out, mine.grad, part.weight.grad * 2, part.state_dict()),
                (expected[rows], x.grad[rows], whole.weight.grad, whole.state_dict()),
            )

        def work(rank):
            assert rank < torch.cuda.device_count()
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            layer = torch.nn.Linear(1, 1).cuda()
            model = torch.nn.parallel.DistributedDataParallel(layer, [rank], output_device=rank)
            model(torch.tensor([rank + 1.0], device=rank)).backward()
            check_batch_norm(rank, slice(2, 5) if rank else slice(2))
            check_batch_norm(rank, slice(5) if rank else slice(0), momentum=None)
            alone = torch.nn.SyncBatchNorm(1, process_group=dist.new_subgroups(1)[0])
            assert alone(torch.tensor([[0.0], [rank + 1]])).round().tolist() == [[-1], [1]]
            dist.barrier(device_ids=[torch.cuda.current_device()])
            os.write(1, f"{layer.weight.grad.item()} ".encode())
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="forkserver")
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    arguments = *CONSOLE, "run", "--device", "cpu", "job.py", tmp_path / "store"
    variables = {"CUDA_VISIBLE_DEVICES": "0,1", "GLOO_SOCKET_IFNAME": loopback}
    done = python(*arguments, files={"job.py": script}, **variables)
    assert (done.returncode, done.stdout) == (0, "1.5 1.5 "), done.stderr


def test_a_real_helper_is_kept_only_if_it_serves(python):
    script = """
        import sparse3d, spconv, torch_scatter, flash_attn, torch_cluster, pointops, torchsparse
        modules = spconv, torch_scatter, flash_attn, torch_cluster, pointops
        print([each.__name__ for each in modules if hasattr(each, "REAL")], torchsparse.__version__)
        raise KeyError
    """
    files = {f"site/{name}.py": "REAL = 1" for name in ("spconv", "torch_scatter", "flash_attn")}
    files |= {"site/torch_cluster.py": "REAL = 1; raise OSError('undefined symbol')"}
    options = "--device", "cpu", "--torchsparse", "1.4"
    done = python("-m", "sparse3d", "run", *options, "job.py", files=files | {"job.py": script})
    assert done.stdout.startswith("['torch_scatter'] 1.4"), done.stderr
    lines = done.stderr.splitlines()
    assert lines[0].endswith("torch_cluster, pointops, torchsparse 1.4; redirected CUDA to cpu")
    assert "torch_scatter" not in lines[0] and lines[-1] == "KeyError"


def test_a_script_may_have_an_adapter_s_name(python):
    done = python(*CONSOLE, "run", "-m", "pointnet2", files={"pointnet2.py": "print(__name__)"})
    assert done.stdout == "__main__\n", done.stderr


def test_a_command_on_the_path(python, tmp_path):
    done = python(*CONSOLE, "run", "sh", "-c", "exit 5")
    assert done.returncode == 5
    done = python(*CONSOLE, "run", "missing.py")
    assert done.returncode == 2 and "can't open file" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "give a script"),
        ("run --device cpu -m", "give a script"),
        ("run --device gpu job.py", "--device must be"),
        ("run --device cuda:2 job.py", "CUDA_VISIBLE_DEVICES is '4,5'"),
        ("run --torchsparse 1.2 job.py", "invalid choice"),
        ("run --cfg job.py", "unrecognized arguments: --cfg"),
    ],
)
def test_bad_arguments(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr(os, "execve", lambda *args: pytest.fail("It started the program."))
    with pytest.raises(SystemExit, match="2"):
        command.main("sparse3d", list, arguments.split())
    assert message in capsys.readouterr().err
