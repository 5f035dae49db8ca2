//! The devices that the flags ask for.

use anyhow::{Error, Result, anyhow, bail, ensure};
use burn::tensor::Device;
use burn_amp::{Autocast, DeviceSet, Server, World};
use burn_safe_norm::remote;

use super::Flags;
use super::flags::Mode;
use super::program::{self, say};

pub struct Hardware {
    pub backend: String,
    /// This process's, without autodiff. There is at least one.
    pub devices: Vec<Device>,
    /// Without --distributed, this process is its only rank.
    pub world: World,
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
        hardware.devices[0].seed(flags.seed);
        Ok(hardware)
    }

    fn local(flags: &Flags) -> Result<Self> {
        let count = flags.devices.unwrap_or(1);
        let (backend, world) = if flags.distributed {
            let config = World::options()
                .with_backend(flags.backend)
                .with_devices(count);
            let world = config.with_shared_gpus(flags.share_adapter).init()?;
            program::become_rank(&world);
            (world.backend(), world)
        } else {
            warn_if_launched();
            let found = DeviceSet::find(flags.backend)?;
            let devices = match flags.share_adapter {
                true => found.share_first(count)?,
                false => found.take(count)?,
            };
            (found.backend(), World::alone(&devices))
        };
        let mut devices = world.devices().to_vec();
        if flags.mode == Mode::Autocast {
            // This is `device.amp(precision)`, with the norm's kernels too.
            let server = Server::new(devices).with_autocast(flags.precision);
            devices = server.with_ops(remote::ops()).host()?;
        }
        Ok(Self {
            backend: backend.to_string(),
            world,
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
        let (devices, urls): (Vec<_>, _) = found.into_iter().take(count).unzip();
        Ok(Self {
            backend: "remote".to_owned(),
            world: World::alone(&devices),
            devices,
            urls,
        })
    }

    /// The devices of all ranks.
    pub fn count(&self) -> usize {
        self.world.size() * self.devices.len()
    }

    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// Whether it `holds` on any rank. It waits for them all.
    pub fn anywhere(&self, holds: bool) -> Result<bool> {
        Ok(self.world.all_gather(holds)?.contains(&true))
    }

    /// For a download, which the others then find in the cache.
    pub fn first_rank_first<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        let first = (self.rank() == 0).then(&work).transpose()?;
        self.anywhere(false)?;
        first.map_or_else(work, Ok)
    }

    /// Fails unless all ranks have the same `facts`.
    pub fn expect_alike<const N: usize>(&self, facts: [String; N]) -> Result<()> {
        let all = self.world.all_gather(facts.to_vec())?;
        for (rank, theirs) in all.iter().enumerate() {
            if let Some((first, other)) = all[0]
                .iter()
                .zip(theirs)
                .find(|(first, other)| first != other)
            {
                bail!("the ranks differ: rank 0 has {first}, where rank {rank} has {other}");
            }
        }
        Ok(())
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

fn warn_if_launched() {
    let counts = [
        "OMPI_COMM_WORLD_SIZE",
        "PMI_SIZE",
        "SLURM_STEP_NUM_TASKS",
        "WORLD_SIZE",
    ]
    .map(std::env::var);
    if let Some(count @ 2..) = counts
        .iter()
        .flatten()
        .find_map(|it| it.parse::<u64>().ok())
    {
        say(format_args!(
            "warning: a launcher has started {count} processes. Without --distributed, each trains a model of its own"
        ));
    }
}
