//! What the library's log says about its transfers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use burn::tensor::Device;

pub struct Traffic {
    /// The transfers, and their bytes.
    moved: [AtomicUsize; 2],
    device: OnceLock<Device>,
    averaged: Mutex<Option<Instant>>,
}

pub static TRAFFIC: Traffic = Traffic {
    moved: [const { AtomicUsize::new(0) }; 2],
    device: OnceLock::new(),
    averaged: Mutex::new(None),
};

impl Traffic {
    pub fn listen(&'static self) {
        if log::set_logger(self).is_ok() {
            log::set_max_level(log::LevelFilter::Trace);
        }
    }

    /// Since the last call.
    pub fn take(&self) -> [usize; 2] {
        self.moved
            .each_ref()
            .map(|it| it.swap(0, Ordering::Relaxed))
    }

    pub fn time_averaging_on(&self, device: Device) {
        self.device.get_or_init(|| device);
    }

    /// When that device last had the mean of the ranks' gradients.
    pub fn averaged(&self) -> Option<Instant> {
        self.averaged.lock().ok()?.take()
    }
}

impl log::Log for Traffic {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() == log::Level::Trace && metadata.target().starts_with("burn_amp::")
    }

    fn log(&self, record: &log::Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = record.args().to_string();
        if let Some(bytes) = line.split(' ').find_map(|word| word.parse().ok()) {
            self.moved[0].fetch_add(1, Ordering::Relaxed);
            self.moved[1].fetch_add(bytes, Ordering::Relaxed);
        } else if line == "the gradients are averaged"
            && let (Some(Ok(())), Ok(mut averaged)) =
                (self.device.get().map(Device::sync), self.averaged.lock())
        {
            *averaged = Some(Instant::now());
        }
    }

    fn flush(&self) {}
}
