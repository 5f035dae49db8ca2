"""What the bundle runs, in the order of its importance."""

import sys
from dataclasses import dataclass, field

PRECISIONS = ["f16", "bf16", "f32"]
MODELS = ["resnet50", "gpt2"]
LLAMAS = ["llama", "llama-lean", "llama-lean-long", "llama-lora"]
SAVERS = [f"saver-{it}" for it in ["attention", "attention-long", "head", "adapter"]]
HOSTS = ["host", "host-48"]
UPDATES = ["resnet50", "gpt2", "small", "large", "resnet50-channels-last"]
NORMS = [
    shape + suffix
    for suffix in ["-f16", ""]
    for shape in ["resnet-channels-last", "resnet", "stem", "deep", "mlp", "layer-norm", "rms-norm"]
]
DEVICES = [f"{model}/{count}" for model in ["small", "resnet50"] for count in [1, 2, 4]]
PASSES = ["pass-encoder", "pass-causal", "pass-groupnorm", "pass-batchnorm", "pass-segmenter", "pass-flow"]
# Tests whose names start like this run first. Most of the others would pass or fail without a GPU too.
KERNEL_TESTS = tuple(
    f"amp::{module}"
    for module in [
        "kernels",
        "norm_kernels",
        "fused::kernels",
        "half::products",
        "half::rule",
        "precision",
        "capture::replays",
        "cache",
    ]
)


@dataclass
class Job:
    name: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Stage:
    """Its `share` is of the time, against the other stages of its phase."""

    share: int
    jobs: list[Job]
    side_by_side: bool = False
    # Whether its jobs only save later ones time, so that nothing depends on how they end.
    optional: bool = False


@dataclass
class Planner:
    tests: list[str]
    small: bool

    def benchmark(self, backend: str, program: str, title: str, cases: list[str]) -> Job:
        trial = ["--small", "--rounds", "1"] if self.small else []
        command = [f"bin/{program}", "--backend", backend, "--json", *trial, *cases]
        return Job(f"{backend} {title}", command, {"PYTHON": sys.executable})

    def pytorch(self, program: str, title: str, cases: list[str]) -> Job:
        # Without a GPU it takes the small sizes.
        env = {"CUDA_VISIBLE_DEVICES": ""} if self.small else {}
        return Job(f"pytorch {title}", [sys.executable, "pytorch.py", program, *cases], env)

    def testing(self, backend: str) -> Stage:
        """A process compiles one kernel at a time, so each test gets its own."""
        # What autotune chooses on a crowded GPU must not reach the benchmarks.
        env = {"BURN_AMP_TEST_BACKEND": backend, "CUBECL_ENVIRONMENT": "tests"}
        names = [name for name in self.tests if backend == "wgpu" or "on_wgpu_" not in name]
        names.sort(key=lambda name: not name.startswith(KERNEL_TESTS))
        return Stage(
            3, [Job(f"{backend} test {it}", ["bin/tests", "--exact", it], env) for it in names], True
        )

    def whole_steps(self, backend: str) -> list[Stage]:
        cases = [f"{model}-{precision}" for precision in PRECISIONS for model in MODELS]
        compiling = [self.benchmark(backend, "train", f"compile {it}", [it]) for it in cases]
        for job in compiling:
            job.env |= {"CUBECL_AUTOTUNE_CACHE": "0", "CUBECL_THROUGHPUT_CACHE": "0"}
        timed = [self.benchmark(backend, "train", f"steps {it}", [it]) for it in cases]
        return [
            Stage(3, compiling, True, optional=True),
            Stage(4, [self.pytorch("train", "steps", cases), *timed]),
        ]

    def captured_steps(self, backend: str) -> Stage:
        """The host cases run PyTorch in turns, with and without its CUDA graphs."""
        cases = [f"{model}-captured" for model in MODELS]
        jobs = [
            self.benchmark(backend, "train", "host", ["--pytorch", *(HOSTS[:1] if self.small else HOSTS)]),
            self.pytorch("train", "captured", cases),
            *(self.benchmark(backend, "train", f"captured {it}", [it]) for it in cases),
        ]
        return Stage(2, jobs)

    def llamas(self, backend: str) -> Stage:
        # On the CPU, PyTorch takes minutes over the long one.
        theirs = self.pytorch("train", "llamas", LLAMAS[:1] if self.small else LLAMAS)
        return Stage(3, [theirs, *(self.benchmark(backend, "train", f"llamas {it}", [it]) for it in LLAMAS)])

    def parts(self, backend: str) -> Stage:
        updates, norms = (["small"], ["mlp-f16", "layer-norm-f16"]) if self.small else (UPDATES, NORMS)
        jobs = [
            self.benchmark(backend, "step", "update", ["--pytorch", *updates]),
            self.benchmark(backend, "norm", "norms", norms),
            self.pytorch("norm", "norms", norms),
            self.benchmark(backend, "train", "loss", ["cross-entropy"]),
            self.pytorch("train", "loss", ["cross-entropy"]),
        ]
        return Stage(2, jobs)

    def others(self, backend: str) -> Stage:
        """The rest of docs/benchmarks.md, and two trainers. Their figures are only in the report."""
        flags = [
            "--backend",
            backend,
            "--json",
            *(["--steps", "2", "--batch-size", "2"] if self.small else []),
        ]
        jobs = [
            Job(f"{backend} classify", ["bin/classify", *flags]),
            Job(f"{backend} language", ["bin/language", "--mode", "autocast", *flags]),
        ]
        networks = ["transformer", "cnn", "cnn-groupnorm", "transformer-fused"]
        if not self.small:
            jobs += [
                self.benchmark(backend, "train", "networks", networks),
                self.pytorch("train", "networks", networks),
                self.benchmark(backend, "step", "compact state", ["large-compact", "gpt2-compact"]),
                self.benchmark(backend, "train", "passes", PASSES),
                self.benchmark(backend, "train", "savers", SAVERS),
                self.benchmark(backend, "train", "socket", ["deep"]),
                self.benchmark(backend, "parallel", "devices", DEVICES),
            ]
        return Stage(1, jobs)

    def phases(self, backends: list[str]) -> list[list[Stage]]:
        """A phase starts when the one before it is over. A job of PyTorch's that comes twice runs once."""
        main = [
            [
                self.testing(it),
                *self.whole_steps(it),
                self.llamas(it),
                self.captured_steps(it),
                self.parts(it),
            ]
            for it in backends
        ]
        return [*main, [self.others(it) for it in backends]]
