use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::backend::{DispatchDevice, DispatchTensor, Scalar};
use burn::tensor::Device;
use burn_remote::server::{TokenAuthorizer, WebSocketTransport};
use tokio::net::TcpSocket;

use super::handlers::{self, Hostable, RemoteOp, Settings, cannot_serve};
use crate::autocast::AmpDevice;
use crate::device::host::{Host, as_remote};
use crate::device::{DeviceError, DeviceSet, Obstacle, opmath};
use crate::dtype::Precision;
use crate::notice::warn_once;

/// Hosts devices for this process or for other machines, with this crate's fused operations.
///
/// ```
/// use burn_amp::{BackendChoice, DeviceSet, Precision, Server, connect};
///
/// let server = Server::new(DeviceSet::find(BackendChoice::Auto)?.take(1)?)
///     .with_autocast(Precision::F16)
///     .with_token("a long random text");
/// let address = server.listen("127.0.0.1:0".parse()?)?;
///
/// let devices = connect(&format!("ws://{address}"), Some("a long random text"))?;
/// assert_eq!(devices.len(), 1);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Server {
    devices: Vec<Device>,
    token: Option<String>,
    pub(super) settings: Settings,
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("devices", &self.devices)
            .field("autocast", &self.settings.autocast)
            .finish_non_exhaustive()
    }
}

impl Server {
    /// A server of `devices`, which must belong to one backend, without autocast.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Self {
        Self {
            devices: devices.into_iter().map(Device::without_autodiff).collect(),
            token: None,
            settings: Settings::default(),
        }
    }

    /// Runs the clients' operations through [`Amp`](crate::Amp).
    #[must_use]
    pub fn with_autocast(mut self, precision: Precision) -> Self {
        self.settings.autocast = Some(precision);
        self
    }

    /// Admits only clients that have `token`.
    #[must_use]
    pub fn with_token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Adds other crates' operations by name, such as those of `burn_safe_norm::remote::ops()`. Each
    /// is a function from its scalars and inputs to its outputs.
    ///
    /// Under autocast, a tensor that the client sees as f32 may arrive in half, and may be returned in
    /// half. After a panic, reading its outputs gives the message as an error.
    #[must_use]
    pub fn with_ops<F>(mut self, ops: impl IntoIterator<Item = (&'static str, F)>) -> Self
    where
        F: Fn(&[Scalar], Vec<DispatchTensor>) -> Vec<DispatchTensor> + Send + Sync + 'static,
    {
        for (name, op) in ops {
            self.settings.ops.push((name, Arc::new(op) as RemoteOp));
        }
        self
    }

    /// Serves this process alone, on loopback with a random token, and returns the hosted devices.
    /// They keep their threads until the process ends, so call it once and keep them.
    ///
    /// # Errors
    ///
    /// As [`listen`](Self::listen).
    pub fn host(&self) -> Result<Vec<Device>, DeviceError> {
        const MANY: usize = 16;
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        if CALLS.fetch_add(1, Ordering::Relaxed) == MANY {
            crate::notice::warn(&format!(
                "this process has hosted more than {MANY} servers, and each keeps its threads until the \
                 end. Call `Server::host` once and keep its devices, or use `device.amp(..)`"
            ));
        }
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(cannot_serve)?;
        let token = secret.map(|byte| format!("{byte:02x}")).concat();
        let mut server = self.clone().with_token(&token);
        server.settings.private = true;
        let address = server.listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let hosted = super::connect::connect_unwatched(&format!("ws://{address}"), Some(&token))?;
        for (device, behind) in hosted.iter().zip(&self.devices) {
            if let Some((remote, host)) = as_remote(device).zip(Host::of(device, Host::clone)) {
                let local = Some(behind.clone());
                Host { local, ..host }.remember(remote);
            }
        }
        Ok(hosted)
    }

    /// Serves on `address`, on background threads, until the process ends. Port 0 takes a free one,
    /// and the address that is returned has it. The connection is not encrypted.
    ///
    /// # Errors
    ///
    /// If the address is taken, or is not loopback and there is no token, or a device cannot be
    /// served in the precision.
    pub fn listen(&self, address: SocketAddr) -> Result<SocketAddr, DeviceError> {
        if self.token.is_none() && !address.ip().is_loopback() {
            let reason = format!("{address} is open to other machines, so it needs a token");
            return Err(cannot_serve(reason));
        }
        match self.devices.first().map(Device::as_dispatch) {
            None => Err(cannot_serve("there are no devices")),
            #[cfg(feature = "kernels")]
            Some(DispatchDevice::Cube(_)) => self.start::<burn::backend::Cube>(address),
            #[cfg(feature = "flex")]
            Some(DispatchDevice::Flex(_)) => self.start::<burn::backend::Flex>(address),
            Some(DispatchDevice::Remote(_)) => Err(cannot_serve(
                "the device is served already. Turn on autocast where it is hosted",
            )),
            #[allow(unreachable_patterns, reason = "the build may have no other backend")]
            Some(other) => Err(cannot_serve(format!(
                "{other:?} needs burn-amp's feature for its backend: `cuda`, `wgpu`, `flex` or, \
                 for another CubeCL backend, `kernels`"
            ))),
        }
    }

    #[cfg_attr(not(any(feature = "kernels", feature = "flex")), allow(dead_code))]
    fn start<B: Hostable>(&self, address: SocketAddr) -> Result<SocketAddr, DeviceError> {
        let precision = self.settings.autocast.unwrap_or(Precision::F32);
        let mut hosted = Vec::new();
        for device in &self.devices {
            let inner = B::device(device.as_dispatch());
            let inner = inner.ok_or_else(|| cannot_serve("the devices are of several backends"))?;
            let name = crate::device::open(device).map(|()| DeviceSet::name_of(device));
            let name = name.map_err(cannot_serve)?;
            if !device.supports_dtype(precision.dtype()) {
                return Err(cannot_serve(format!("{name} has no {precision}")));
            }
            let obstacle = opmath::obstacle(device);
            if let Some(obstacle) = obstacle.filter(|it| *it != Obstacle::Cpu)
                && precision != Precision::F32
            {
                let effect = format!("autocast on {name} runs its products in f32");
                warn_once(format!("{effect}: {obstacle}"));
            }
            hosted.push((AmpDevice::new(inner, precision), name, obstacle));
        }
        let mut server = handlers::server::<B>(&self.settings, hosted)?;
        if let Some(token) = &self.token {
            let authorizer = TokenAuthorizer::new(token.as_str());
            server =
                server.with_authorizer(authorizer.or(Err(cannot_serve("the token is empty")))?);
        }

        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).enable_all().build();
        let runtime = runtime.map_err(cannot_serve)?;
        let listener = bind(address, &runtime);
        let (listener, address) = match listener {
            Ok(bound) => bound,
            Err(error) => {
                runtime.shutdown_background();
                return Err(cannot_serve(format!("{address}: {error}")));
            }
        };
        // Unlike `serve`, this installs no logger and no signal handler.
        let serving = server.serve_async(WebSocketTransport::from_listener(listener));
        runtime.spawn(async move {
            if let Err(error) = serving.await {
                log::error!("the server on {address} stopped: {error}");
            }
        });
        // Tensors can outlive any handle, and dropping the runtime would wait for its clients.
        std::mem::forget(runtime);
        Ok(address)
    }
}

fn bind(
    address: SocketAddr,
    runtime: &tokio::runtime::Runtime,
) -> std::io::Result<(std::net::TcpListener, SocketAddr)> {
    let _context = runtime.enter();
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // Connections inherit this. Without it, a second small answer waits 40 ms for the first's receipt.
    socket.set_nodelay(true)?;
    // A server that was killed can start again at once. On Windows this would share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    let address = socket.local_addr()?;
    Ok((socket.listen(128)?.into_std()?, address))
}
