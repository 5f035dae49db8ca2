//! When queued work runs, seen through the C interface. Each test has devices of its own, since
//! nothing may finish another's work.

use std::ffi::CString;
use std::mem::MaybeUninit;

use super::cuda::*;
use super::graphs::*;
use super::nccl::*;

fn made<T>(call: impl FnOnce(Out<T>) -> u32) -> T {
    let mut value = MaybeUninit::uninit();
    assert_eq!(call(&mut value), 0);
    // SAFETY: a call that succeeds has written its result.
    unsafe { value.assume_init() }
}

/// A word on a device, with a stream.
struct Word {
    device: usize,
    address: u64,
    stream: usize,
}

impl Word {
    fn new(device: usize) -> Self {
        cuCtxSetCurrent(device + 1);
        Self {
            device,
            address: made(|it| cuMemAlloc_v2(it, 8)),
            stream: made(|it| cuStreamCreate(it, 1)),
        }
    }

    fn on_another_stream(&self) -> Self {
        let stream = Self::new(self.device).stream;
        Self { stream, ..*self }
    }

    fn set(&self, value: f32) {
        cuCtxSetCurrent(self.device + 1);
        let body = format!("st.global.b32 [%out], {};", value.to_bits());
        let text = CString::new(crate::tests::module(&body)).unwrap();
        let arguments = [(&raw const self.address).cast::<u8>()];
        // SAFETY: the strings end with zeros, and the kernel has one parameter of 8 bytes.
        unsafe {
            let module = made(|it| cuModuleLoadData(it, text.as_ptr()));
            let kernel = made(|it| cuModuleGetFunction(it, module, c"k".as_ptr()));
            cuLaunchKernel(
                kernel,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                self.stream,
                arguments.as_ptr(),
                0,
            );
        }
    }

    fn get(&self) -> f32 {
        cuCtxSetCurrent(self.device + 1);
        let mut value = 0.0f32;
        let to = (&raw mut value).expose_provenance();
        // SAFETY: a copy to pageable memory is done when the call returns.
        unsafe { cuMemcpyDtoHAsync_v2(to, self.address, 4, self.stream) };
        value
    }

    fn wait_for(&self, other: &Self) {
        let event = made(|it| cuEventCreate(it, 0));
        cuEventRecord(event, other.stream);
        cuStreamWaitEvent(self.stream, event, 0);
    }
}

#[test]
fn another_streams_work_runs_only_if_awaited_and_then_before_all_of_this_ones() {
    let ours = Word::new(10);
    let theirs = ours.on_another_stream();
    theirs.set(1.0);
    assert!(ours.get().is_nan());
    ours.wait_for(&theirs);
    theirs.set(2.0);
    assert_eq!(ours.get(), 1.0);

    ours.set(3.0);
    ours.wait_for(&theirs);
    assert_eq!(ours.get(), 3.0);
}

#[test]
fn page_locked_memory_is_read_when_the_copy_runs_and_pageable_memory_at_once() {
    let (word, mut pageable) = (Word::new(11), 0.0f32);
    let pinned = std::ptr::with_exposed_provenance_mut(made(|it| cuMemAllocHost_v2(it, 4)));
    for (source, expected) in [(pinned, 2.0), (&raw mut pageable, 1.0)] {
        // SAFETY: both point to 4 bytes that outlive the copy.
        unsafe {
            source.write(1.0f32);
            cuMemcpyHtoDAsync_v2(word.address, source.expose_provenance(), 4, word.stream);
            source.write(2.0);
        }
        assert_eq!(word.get(), expected);
    }
}

#[test]
fn an_all_reduce_waits_for_its_own_streams_and_no_others() {
    let (words, mut ranks) = ([12, 13].map(Word::new), [0; 2]);
    // SAFETY: both arrays have two entries.
    let mut init =
        |devices: [i32; 2]| unsafe { ncclCommInitAll(ranks.as_mut_ptr(), 2, devices.as_ptr()) };
    assert_ne!(init([12, 12]), 0);
    assert_eq!(init([12, 13]), 0);

    words[0].set(1.0);
    words[1].set(2.0);
    words[1].on_another_stream().set(100.0);
    ncclGroupStart();
    for (word, rank) in words.iter().zip(ranks) {
        ncclAllReduce(word.address, word.address, 1, 7, 0, rank, word.stream);
    }
    ncclGroupEnd();
    assert_eq!(words.each_ref().map(Word::get), [3.0; 2]);
}

/// Runs `body` in a process of its own, once for each of `cases`. Returns what each has printed before it was ended, if it was.
fn faults_of(cases: usize, body: impl FnOnce(usize)) -> Vec<Option<String>> {
    if let Ok(case) = std::env::var("CASE") {
        body(case.parse().unwrap());
        std::process::exit(0);
    }
    let run = |case: usize| {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", std::thread::current().name().unwrap()]);
        let output = child.env("CASE", case.to_string()).output().unwrap();
        (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
    };
    (0..cases).map(run).collect()
}

#[test]
fn a_fault_ends_the_process_with_a_message() {
    let faults = faults_of(1, |_| {
        let mut word = Word::new(0);
        word.address += 2;
        word.set(1.0);
        cuStreamSynchronize(word.stream);
    });
    assert!(
        faults[0]
            .as_ref()
            .unwrap()
            .contains("simulated CUDA: `k`, block 0"),
        "{faults:?}"
    );
}

#[test]
fn captured_work_runs_only_when_its_graph_is_launched_and_reads_memory_anew() {
    let faults = faults_of(1, |_| {
        let word = Word::new(0);
        let source: *mut f32 =
            std::ptr::with_exposed_provenance_mut(made(|it| cuMemAllocHost_v2(it, 4)));
        cuStreamBeginCapture_v2(word.stream, 0);
        // SAFETY: the source has 4 bytes, and is never freed.
        unsafe { cuMemcpyHtoDAsync_v2(word.address, source.expose_provenance(), 4, word.stream) };
        let graph = made(|it| cuStreamEndCapture(word.stream, it));
        let executable = made(|it| cuGraphInstantiateWithFlags(it, graph, 0));
        cuGraphDestroy(graph);
        assert!(word.get().is_nan());
        for value in [1.0, 2.0] {
            // SAFETY: as above.
            unsafe { source.write(value) };
            cuGraphLaunch(executable, word.stream);
            assert_eq!(word.get(), value);
        }
    });
    assert_eq!(faults, [None]);
}

#[test]
fn a_call_that_is_illegal_during_a_capture_is_a_fault() {
    type Call = fn(&Word, &Word);
    let calls: [(Call, &str); 10] = [
        (
            |_, _| _ = made(|it| cuMemAlloc_v2(it, 8)),
            "allocating memory",
        ),
        (
            |_, _| std::thread::spawn(|| _ = Word::new(1)).join().unwrap(),
            "allocating memory",
        ),
        (
            |_, _| _ = made(|it| cuMemAllocHost_v2(it, 8)),
            "allocating page-locked",
        ),
        (|word, _| _ = cuMemFree_v2(word.address), "freeing memory"),
        (|word, _| word.set(1.0), "loading a module"),
        (|word, _| _ = word.get(), "being captured"),
        (
            |_, other| _ = cuStreamSynchronize(other.stream),
            "waiting for a stream",
        ),
        (|word, other| word.wait_for(other), "outside its capture"),
        (|word, other| other.wait_for(word), "recording an event"),
        (
            |word, _| _ = cuStreamBeginCapture_v2(word.stream, 0),
            "beginning a capture",
        ),
    ];
    let faults = faults_of(calls.len(), |case| {
        let word = Word::new(0);
        let other = word.on_another_stream();
        cuStreamBeginCapture_v2(word.stream, 0);
        calls[case].0(&word, &other);
    });
    for (fault, (_, words)) in faults.into_iter().zip(calls) {
        assert!(
            fault.as_ref().is_some_and(|it| it.contains(words)),
            "{words}: {fault:?}"
        );
    }
}
