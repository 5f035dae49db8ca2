//! The trainers' downloads, from a hub on loopback that serves the tiny GPT-2.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};

use super::programs::{Run, program};

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// Its address, and the head of each request. The first request fails, as a busy server's may.
fn hub() -> (String, Receiver<String>) {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (number, stream) in listener.incoming().enumerate() {
            let mut stream = stream.unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let name = head[0]
                .split(' ')
                .nth(1)
                .unwrap()
                .rsplit('/')
                .next()
                .unwrap();
            let body = std::fs::read(Path::new("tests/fixtures/pytorch/gpt2").join(name)).unwrap();
            let (status, len) = (if number == 0 { "503 Busy" } else { "200 OK" }, body.len());
            let fields = format!(
                "Content-Length: {len}\r\nETag: \"{len}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close"
            );
            _ = sender.send(head.join("\n"));
            write!(stream, "HTTP/1.1 {status}\r\n{fields}\r\n\r\n").unwrap();
            if head[0].starts_with("GET") {
                stream.write_all(&body).unwrap();
            }
        }
    });
    (url, requests)
}

fn gpt2(home: &Path, url: &str, env: &[(&str, &str)]) -> Run {
    let mut command = program("gpt2", "--backend cpu --context 16 --steps 1 --json");
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("HF_") || name.to_lowercase().ends_with("_proxy"))
    {
        command.env_remove(name);
    }
    command
        .env("HF_HOME", home)
        .env("HF_HUB_CACHE", home.join("shared"))
        .env("HF_ENDPOINT", url);
    Run::of(
        command
            .envs(env.iter().copied())
            .arg("--output")
            .arg(tempfile::tempdir_in(home).unwrap().keep()),
    )
}

#[test]
fn a_download_goes_into_the_standard_cache_which_then_serves_without_a_request() {
    let (home, (url, requests)) = (tempfile::tempdir().unwrap(), hub());
    let offline = [("HF_HUB_OFFLINE", "1")];
    gpt2(home.path(), &url, &offline)
        .assert_fails(1, &["HF_HUB_OFFLINE", "hf download distilbert/distilgpt2"]);
    assert_eq!(requests.try_iter().count(), 0);

    gpt2(home.path(), &url, &[("HF_TOKEN", "made-up")]).report();
    let made: Vec<_> = requests.try_iter().collect();
    assert!(
        made.len() == 7 && made.iter().all(|it| it.contains("Bearer made-up")),
        "{made:?}"
    );
    let snapshot = home
        .path()
        .join("shared/models--distilbert--distilgpt2/snapshots")
        .join(COMMIT);
    // Others can read it as they can any new file.
    let usual = std::fs::File::create(home.path().join("usual")).unwrap();
    let weights = std::fs::metadata(snapshot.join("model.safetensors")).unwrap();
    assert_eq!(
        weights.permissions(),
        usual.metadata().unwrap().permissions()
    );

    for env in [&offline[..], &[]] {
        gpt2(home.path(), &url, env).report();
        assert_eq!(requests.try_iter().count(), 0);
    }
}

#[test]
fn a_run_waits_while_another_process_downloads_the_same_file() {
    let (home, (url, requests)) = (tempfile::tempdir().unwrap(), hub());
    let locks = home
        .path()
        .join("shared/.locks/models--distilbert--distilgpt2");
    std::fs::create_dir_all(&locks).unwrap();
    let config = std::fs::metadata("tests/fixtures/pytorch/gpt2/config.json").unwrap();
    let lock = std::fs::File::create(locks.join(format!("{}.lock", config.len()))).unwrap();
    lock.lock().unwrap();
    // The third request comes when hf-hub has given up on the lock.
    let holder = std::thread::spawn(move || {
        let third = requests.iter().nth(2).unwrap();
        drop(lock);
        third
    });
    gpt2(home.path(), &url, &[]).report();
    let third = holder.join().unwrap();
    assert!(third.starts_with("HEAD") && third.contains("config.json"));
}

#[test]
fn a_hub_that_never_answers_is_an_error_at_the_time_limit() {
    let (home, silent) = (
        tempfile::tempdir().unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let url = format!("http://{}", silent.local_addr().unwrap());
    gpt2(home.path(), &url, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")])
        .assert_fails(1, &["config.json", "1 seconds", "--model"]);
}
