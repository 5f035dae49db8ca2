//! The devices that the flags ask for.

use anyhow::{Error, Result, anyhow, bail, ensure};
use burn::tensor::Device;
use burn_amp::{Autocast, DeviceSet, Server};
use burn_safe_norm::remote;

use super::Flags;
use super::flags::Mode;

pub struct Hardware {
    pub backend: String,
    /// Without autodiff. There is at least one.
    pub devices: Vec<Device>,
    /// The server of each device, under --remote.
    urls: Vec<String>,
}

impl Hardware {
    /// Also seeds the first device, for the weights that are made on it.
    pub fn open(flags: &Flags) -> Result<Self> {
        let hardware = match flags.remote.is_empty() {
            true => Self::local(flags)?,
            false => Self::remote(flags)?,
        };
        for device in &hardware.devices {
            if remote::ops().all(|(name, _)| device.hosts_op(name)) {
                remote::assume_registered(device);
            }
        }
        hardware.devices[0].seed(flags.seed);
        Ok(hardware)
    }

    fn local(flags: &Flags) -> Result<Self> {
        let (found, count) = (DeviceSet::find(flags.backend)?, flags.devices.unwrap_or(1));
        let mut devices = match flags.share_adapter {
            true => found.share_first(count)?,
            false => found.take(count)?,
        };
        if flags.mode == Mode::Autocast {
            // This is `device.amp(precision)`, with the norm's kernels too.
            let server = Server::new(devices).with_autocast(flags.precision);
            devices = server.with_ops(remote::ops()).host()?;
        }
        Ok(Self {
            backend: found.backend().to_string(),
            devices,
            urls: Vec::new(),
        })
    }

    fn remote(flags: &Flags) -> Result<Self> {
        let token = std::env::var("BURN_AMP_TOKEN").ok();
        let wanted = (flags.mode == Mode::Autocast).then_some(flags.precision);
        let mut found = Vec::new();
        for url in &flags.remote {
            for device in burn_amp::connect(url, token.as_deref())? {
                match device.autocast() {
                    hosted if hosted == wanted => found.push((device, url.clone())),
                    Some(hosted) => bail!(
                        "{url} casts to {hosted}, so it needs --mode autocast --precision {hosted}"
                    ),
                    None => {
                        bail!("{url} was started without --autocast, so it needs --mode master")
                    }
                }
            }
        }
        let count = flags.devices.unwrap_or(found.len());
        let name =
            |(device, url): &(Device, String)| format!("{} at {url}", DeviceSet::name_of(device));
        ensure!(
            (1..=found.len()).contains(&count),
            "asked for {count} devices, but the count must be from 1 to {}: the servers have {}",
            found.len(),
            found.iter().map(name).collect::<Vec<_>>().join(", ")
        );
        let (devices, urls) = found.into_iter().take(count).unzip();
        Ok(Self {
            backend: "remote".to_owned(),
            devices,
            urls,
        })
    }

    /// Where the model is built, with autodiff.
    pub fn first(&self) -> Device {
        self.devices[0].clone().autodiff()
    }

    pub fn adapter(&self) -> String {
        let mut names: Vec<_> = self.devices.iter().map(DeviceSet::name_of).collect();
        names.dedup();
        names.join(", ")
    }

    /// A server that has ended shows up in many ways, and is the cause of all of them.
    pub fn explain(&self, error: Error) -> Error {
        let mut servers = self.devices.iter().zip(&self.urls);
        match servers.find(|(device, _)| device.sync().is_err()) {
            Some((_, url)) => anyhow!(
                "the server at {url} no longer answers. It has ended, or its connection has. \
                 With --checkpoint, --resume continues the run"
            ),
            None => error,
        }
    }
}
