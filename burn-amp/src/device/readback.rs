//! A small integer tensor that is read at most once, and possibly in the background.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use burn::backend::DispatchTensor;
use burn::tensor::ExecutionError;
use burn_amp_core::lock;

use super::tensor::read_words;

/// Where the backend leaves the thread that waits for a copy. The thread gives `None` if the copy
/// failed; an ordinary read then finds the error.
#[derive(Clone, Debug, Default)]
struct Inbox(Arc<Mutex<Option<Waiter>>>);

type Waiter = JoinHandle<Option<Vec<u32>>>;

impl Inbox {
    /// Runs `copy` on a thread of its own. A future kept until its result is wanted would not do:
    /// wgpu's runtime polls without pause while a read is open, and CUDA's blocks when polled.
    #[cfg(any(feature = "kernels", feature = "serve"))]
    fn run(&self, copy: impl FnOnce() -> Option<Vec<u32>> + Send + 'static) {
        let waiter = std::thread::Builder::new().spawn(copy).ok();
        *lock(&self.0) = waiter;
    }

    fn collect(&self) -> Option<Vec<u32>> {
        let waiter = lock(&self.0).take();
        waiter?.join().ok()?
    }
}

#[derive(Debug)]
pub struct Readback {
    tensor: DispatchTensor,
    inbox: Inbox,
    words: OnceLock<Vec<u32>>,
}

impl Readback {
    pub fn new(tensor: DispatchTensor) -> Self {
        Self {
            tensor,
            inbox: Inbox::default(),
            words: OnceLock::new(),
        }
    }

    /// For a tensor whose words the host has already.
    pub fn known(tensor: DispatchTensor, words: Vec<u32>) -> Self {
        let readback = Self::new(tensor);
        readback.words.get_or_init(|| words);
        readback
    }

    pub fn tensor(&self) -> DispatchTensor {
        self.tensor.clone()
    }

    /// Begins the copy to the host without waiting for it.
    pub fn start(&self) {
        if self.words.get().is_none() {
            start_read(self.tensor(), self.inbox.clone());
        }
    }

    /// The words, if they have been read.
    pub fn peek(&self) -> Option<&[u32]> {
        self.words.get().map(Vec::as_slice)
    }

    /// The words. Unless the copy was started, this waits for all work queued on the device.
    pub fn get(&self) -> Result<&[u32], ExecutionError> {
        if let Some(words) = self.peek() {
            return Ok(words);
        }
        let words = match self.inbox.collect() {
            Some(words) => words,
            None => {
                log::trace!("waiting for the device");
                read_words(self.tensor())?
            }
        };
        Ok(self.words.get_or_init(|| words))
    }
}

// The build may lack backends.
#[allow(unused_variables, unreachable_patterns, clippy::match_single_binding)]
fn start_read(tensor: DispatchTensor, inbox: Inbox) {
    match tensor.kind {
        #[cfg(feature = "kernels")]
        burn::backend::DispatchTensorKind::Cube(_) => {
            use burn_amp_core::extension::cube::{Buffers, queue};
            use cubecl::prelude::CubeElement;

            let start = move |mut buffers: Buffers| {
                let tensor = buffers.remove(0);
                let (words, mut client) = (tensor.meta.num_elements(), tensor.client);
                // SAFETY: the copy is queued on the stream that wrote the buffer, after that write, and
                // the buffer is never written again.
                unsafe { client.set_stream(tensor.handle.stream) };
                inbox.run(move || {
                    let bytes = client.read_one(tensor.handle).ok()?;
                    Some(u32::from_bytes(&bytes).get(..words)?.to_vec())
                });
                Ok(buffers)
            };
            _ = queue("burn_amp::read", vec![tensor], Vec::new(), start);
        }
        #[cfg(feature = "serve")]
        burn::backend::DispatchTensorKind::Remote(tensor) => {
            use std::task::{Context, Poll, Waker};

            use burn::backend::ops::IntTensorOps;

            let mut read = Box::pin(burn::backend::Remote::int_into_data(tensor.int()));
            // The first poll sends the request, which has to follow this thread's work.
            let early = read.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            inbox.run(move || {
                let data = match early {
                    Poll::Ready(data) => data.ok()?,
                    Poll::Pending => burn::backend::read_sync(read).ok()?,
                };
                let words = data.try_into_vec_as::<i32>().ok()?;
                Some(words.into_iter().map(i32::cast_unsigned).collect())
            });
        }
        _ => {}
    }
}

impl Drop for Readback {
    /// A thread that is still inside the driver must not outlive the program's `main`.
    fn drop(&mut self) {
        self.inbox.collect();
    }
}
