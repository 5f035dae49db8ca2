//! `classify --distributed`, as a user starts it.

use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};

use rand::seq::IndexedRandom;
use serde_json::Value;

use super::super::harness::{NO_ADAPTER, assert_says};
use super::super::programs::{FOLDER, Run, program, signal};
use super::super::resuming::under_way;
use super::super::soak;
use super::super::support::backend;
use super::{classify_on, mpirun};

fn number(report: &Value, field: &str) -> f64 {
    report[field].as_f64().unwrap()
}

fn three_ranks_with_one_sample_each_are_one_process_with_three(backend: &str) {
    let flags = format!("--backend {backend} --precision f32 --steps 12 --share-adapter");
    let one = Run::of(&mut program(
        "classify",
        &format!("{flags} --batch-size 3 --json"),
    ))
    .report();
    for shard in ["", "--shard"] {
        let run = Run::of(&mut classify_on(
            &[&*format!("{flags} --sync-norm --batch-size 1 {shard}"); 3],
        ));
        let three = run.report();
        assert!(
            (number(&three, "test_loss") - number(&one, "test_loss")).abs() < 5e-3,
            "{three}\n{one}"
        );
        assert_eq!(
            (&three["devices"], &three["norm_fallbacks"]),
            (&3.into(), &0.into())
        );
        assert_eq!(
            (
                run.out.lines().count(),
                run.err.matches("training on").count()
            ),
            (1, 1),
            "{}",
            run.err
        );
        let share = number(&three, "state_bytes") / number(&one, "state_bytes");
        assert!(
            if shard.is_empty() {
                share == 1.0
            } else {
                share < 0.35
            },
            "{share}"
        );
    }
}

#[test]
fn on_the_cpu_three_ranks_with_one_sample_each_are_one_process_with_three() {
    three_ranks_with_one_sample_each_are_one_process_with_three("cpu");
}

#[test]
fn on_the_gpu_three_ranks_with_one_sample_each_are_one_process_with_three() {
    three_ranks_with_one_sample_each_are_one_process_with_three(&backend().to_string());
}

#[test]
fn sharded_ranks_train_in_half_with_every_option_through_an_epochs_short_last_step() {
    let flags = "--backend cpu --shard --sync-norm --batch-size 119 --accumulate 2 --epochs 8 --optimizer-state compact \
                 --ema 0.5 --warmup 3 --skip-spikes --audit --corrupt-steps 4..5";
    for mode in ["master", "autocast"] {
        let report = Run::of(&mut classify_on(&[&*format!("{flags} --mode {mode}"); 3])).report();
        assert!(
            number(&report, "test_loss") < 1.5 && number(&report, "ema_test_loss") < 1.5,
            "{report}"
        );
        assert_eq!(
            (&report["bad_loss_steps"], &report["audit_findings"]),
            (&1.into(), &0.into())
        );
    }
}

fn errors_with(run: &Run, part: &str) -> usize {
    let is_one = |it: &&str| it.starts_with("error") && it.contains(part);
    run.err.lines().filter(is_one).count()
}

#[track_caller]
fn assert_all_fail(run: &Run, ranks: usize, part: &str) {
    assert!(
        run.code != Some(0) && errors_with(run, part) == ranks,
        "{}",
        run.err
    );
}

/// Ranks that get no `World` cannot wait for each other. So `mpirun` is told to let each say its error, where it would end
/// the job with the first. It then exits with 0.
#[track_caller]
fn refused_on_all(job: &mut std::process::Command, ranks: usize, part: &str) -> Run {
    let run = Run::of(
        job.env("OMPI_MCA_orte_abort_on_non_zero_status", "0")
            .env("OMPI_MCA_orte_allowed_exit_without_sync", "1"),
    );
    assert_eq!(errors_with(&run, part), ranks, "{}", run.err);
    run
}

#[test]
fn no_device_other_flags_and_a_divergence_are_errors_on_every_rank() {
    refused_on_all(
        classify_on(&["--backend cpu", "--backend gpu"]).envs(NO_ADAPTER),
        2,
        "found no device for backend `gpu`",
    );
    assert_all_fail(
        &Run::of(&mut classify_on(&[
            "--backend cpu",
            "--backend cpu --seed 4",
        ])),
        2,
        "rank 1 has --seed 4",
    );
    assert_all_fail(
        &Run::of(&mut classify_on(&[
            "--backend cpu",
            "--backend cpu --optimizer lion",
        ])),
        2,
        "another optimizer",
    );

    let run = Run::of(&mut classify_on(
        &["--backend cpu --shard --batch-size 4 --corrupt-steps 3..9999"; 2],
    ));
    assert_all_fail(&run, 2, "diverged");
    assert_eq!(
        run.err.matches("The batch of step 4").count(),
        1,
        "{}",
        run.err
    );
}

#[test]
fn a_launcher_that_mpi_has_not_heard_of_is_an_error_and_no_launcher_is_one_rank() {
    let alone = |env: &[(&str, &str)]| {
        let mut command = program(
            "classify",
            "--backend cpu --distributed --shard --steps 2 --json",
        );
        Run::of(
            command
                .env("OMPI_MCA_ess_singleton_isolated", "1")
                .env("OMPI_MCA_btl", "self")
                .envs(env.iter().copied()),
        )
    };
    alone(&[("WORLD_SIZE", "4"), ("RANK", "1")])
        .assert_fails(1, &["WORLD_SIZE announces 4", "torchrun"]);
    alone(&[("SLURM_STEP_NUM_TASKS", "8")]).assert_fails(1, &["announces 8", "--mpi=pmix"]);
    // That only describes the allocation.
    assert_eq!(alone(&[("SLURM_NTASKS", "8")]).report()["devices"], 1);

    let forgotten = Run::of(
        mpirun()
            .args(["-n", "2"])
            .arg(FOLDER.join("classify"))
            .args(["--backend", "cpu", "--steps", "1"]),
    );
    assert_says(&forgotten.err, &["Without --distributed"]);
}

/// Two ranks that have written a checkpoint, and their processes.
fn endless(flags: &str, folder: &Path) -> (Child, Vec<u32>) {
    let flags = format!(
        "--backend cpu --batch-size 6 --steps 9999999 --save-every 5 --checkpoint {} {flags}",
        folder.display()
    );
    let job = under_way(&mut classify_on(&[&*flags; 2]), folder);
    let ranks = ranks_of(&job);
    assert_eq!(ranks.len(), 2);
    (job, ranks)
}

fn ranks_of(job: &Child) -> Vec<u32> {
    let is_rank = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| {
            it.contains("(classify)")
                && !it.contains("(classify) Z")
                && it.split(' ').nth(3) == Some(&job.id().to_string())
        })
    };
    let all = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    all.filter(is_rank).collect()
}

#[test]
fn a_sharded_job_comes_through_kills_of_any_rank() {
    let command = |folder: &Path| {
        let own = "--shard --sync-norm --batch-size 3 --steps 150 --save-every 2 --checkpoint";
        let mut command =
            classify_on(&[&*format!("{} {own} {}", soak::FLAGS, folder.display()); 3]);
        command.env("OMPI_MCA_odls_base_sigkill_timeout", "0");
        command
    };
    soak::soak(3, command, |job, _, rng| {
        while ranks_of(job).len() < 3 && job.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(5));
        }
        soak::pause(100, rng);
        if let Some(rank) = ranks_of(job).choose(rng) {
            // SAFETY: it takes no pointers. It fails if the rank has just ended by itself.
            unsafe { libc::kill(*rank as i32, libc::SIGKILL) };
        }
        let killed = Instant::now();
        while !ranks_of(job).is_empty() {
            assert!(
                killed.elapsed().as_secs() < 120,
                "a rank has outlived its job"
            );
            std::thread::sleep(Duration::from_millis(5));
        }
        // Open MPI 4.1's launcher can hang after its ranks, if one has died while it was starting.
        let ended = Instant::now();
        while job.try_wait().unwrap().is_none() && ended.elapsed().as_secs() < 3 {
            std::thread::sleep(Duration::from_millis(5));
        }
        job.kill().unwrap();
    });
}

#[test]
fn sigterm_to_one_rank_saves_one_checkpoint_that_any_number_of_ranks_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let (job, ranks) = endless("--shard --sync-norm --precision f32", folder.path());
    signal(ranks[1], libc::SIGTERM);
    let run = Run::from(job.wait_with_output().unwrap());
    let step: u64 = run
        .err
        .split("interrupted after ")
        .nth(1)
        .and_then(|it| it.split(' ').next()?.parse().ok())
        .expect(&run.err);
    assert_all_fail(&run, 2, &format!("interrupted after {step} steps"));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);

    let reports = [(1, ""), (3, ""), (4, "--shard")].map(|(count, shard)| {
        let copy = tempfile::tempdir().unwrap();
        std::fs::copy(folder.path().join("checkpoint.bpk"), copy.path().join("checkpoint.bpk")).unwrap();
        let (size, steps, copy) = (12 / count, step + 4, copy.path().display());
        let flags = format!("--backend cpu --sync-norm --precision f32 --batch-size {size} --steps {steps} --resume --checkpoint {copy} {shard}");
        Run::of(&mut classify_on(&vec![&*flags; count])).report()
    });
    for report in &reports {
        assert!(
            report["steps"] == step + 4
                && (number(report, "test_loss") - number(&reports[0], "test_loss")).abs() < 1e-4,
            "{reports:?}"
        );
    }
}

#[test]
fn sigusr1_to_the_launcher_saves_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let (job, _) = endless("", folder.path());
    signal(job.id(), libc::SIGUSR1);
    assert_all_fail(
        &job.wait_with_output().unwrap().into(),
        2,
        "which are saved",
    );
}

#[test]
fn a_rank_that_is_killed_or_stopped_ends_the_job() {
    for (fault, said) in [
        (libc::SIGKILL, "Killed"),
        (libc::SIGSTOP, "has not answered for 30 seconds"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let (job, ranks) = endless("", folder.path());
        signal(ranks[1], fault);
        let run = Run::from(job.wait_with_output().unwrap());
        assert!(run.code != Some(0) && run.err.contains(said), "{}", run.err);
    }
}

#[cfg(feature = "simulated")]
#[test]
fn on_cuda_each_rank_needs_a_gpu_of_its_own_and_nccl() {
    let flags = "--backend cuda --steps 1 --batch-size 1";
    refused_on_all(
        classify_on(&[flags; 3]).env("SIMULATED_CUDA_DEVICES", "2"),
        3,
        "more ranks than GPUs: ranks 0 and 2",
    );
    refused_on_all(
        classify_on(&[flags; 2]).env("CUDA_VISIBLE_DEVICES", ""),
        2,
        "found no device",
    );

    let hiding = tempfile::tempdir().unwrap();
    ["libnccl.so", "libnccl.so.2"]
        .iter()
        .for_each(|it| std::fs::write(hiding.path().join(it), "").unwrap());
    let path = format!(
        "{}:{}",
        hiding.path().display(),
        std::env::var("LD_LIBRARY_PATH").unwrap()
    );
    refused_on_all(
        classify_on(&[flags; 2]).env("LD_LIBRARY_PATH", &path),
        2,
        "NCCL was not found",
    );

    // As under Slurm's --gpus-per-task, each sees one GPU, which it calls 0.
    let script = format!(
        "CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_RANK exec \"$0\" --distributed --json {flags}"
    );
    let apart = || {
        let mut command = mpirun();
        command
            .args(["-n", "2", "sh", "-c", &script])
            .arg(FOLDER.join("classify"));
        command
    };
    let run = Run::of(&mut apart());
    assert!(
        run.report()["devices"] == 2 && !run.err.contains("through the host"),
        "{}",
        run.err
    );
    refused_on_all(
        apart().env("SIMULATED_CUDA_NCCL", "refuses"),
        2,
        "--gpus-per-task",
    );
}

#[cfg(feature = "simulated")]
#[test]
fn a_network_that_nccl_cannot_use_is_an_error_before_the_model_is_built() {
    for (fault, said) in [("refuses", "system error"), ("breaks", "network error")] {
        let run = refused_on_all(
            classify_on(&["--backend cuda --steps 1"; 2]).env("SIMULATED_CUDA_NCCL", fault),
            2,
            said,
        );
        assert_says(&run.err, &["BURN_AMP_NCCL=0"]);
        assert!(
            !["training on", "--gpus-per-task", "did not finish"]
                .iter()
                .any(|it| run.err.contains(it)),
            "{}",
            run.err
        );
    }
}
