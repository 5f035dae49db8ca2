//! The client's side: reaching a server, and learning what it hosts.

use std::net::{TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::time::Duration;

use burn::remote::{ConnectError, RemoteHost};
use burn::tensor::{DType, Device};
use burn_amp_core::extension::remote::send;
use serde_json::Value;

use crate::device::DeviceError;
use crate::device::host::{Host, as_remote};
use crate::device::tensor::read_words;

/// Returns `(PROTOCOL, Host)` as JSON, a byte to an integer, padded with spaces.
pub const DESCRIBE: &str = "burn_amp::describe";
pub const DESCRIPTION_BYTES: usize = 8192;
/// Changes whenever an operation's scalars or tensors do.
pub const PROTOCOL: u32 = 9;

const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Connects to a [`Server`](crate::Server) at a URL such as `ws://10.0.0.2:3000`, and returns its
/// devices. On them, the scaler and the fused optimizers run next to the GPU.
///
/// For any other Burn server use Burn's `Device::remote_options`. Each step then brings the
/// gradients, the weights and the optimizer's state to this machine, and sends them back.
///
/// If the server stops answering and the connection stays open, as when its process is suspended, the
/// program waits. It warns within 15 seconds.
///
/// # Errors
///
/// [`DeviceError::Connection`] if nothing listens there, the token is wrong, the server is of another
/// kind or release, or it does not answer within 30 seconds.
pub fn connect(url: &str, token: Option<&str>) -> Result<Vec<Device>, DeviceError> {
    let devices = connect_unwatched(url, token)?;
    let url_of = |device| Host::of(device, |host| host.url.clone());
    if let Some(url) = devices.first().and_then(url_of) {
        super::heartbeat::start(url);
    }
    Ok(devices)
}

pub fn connect_unwatched(url: &str, token: Option<&str>) -> Result<Vec<Device>, DeviceError> {
    let (sender, answer) = mpsc::channel();
    let (owned_url, token) = (url.to_owned(), token.map(str::to_owned));
    // Burn's handshake has no time limit of its own.
    let started = std::thread::Builder::new().spawn(move || sender.send(open(&owned_url, token)));
    let answer = started.map_err(|error| error.to_string()).and_then(|_| {
        let silent = format!("it gave no answer within {} seconds", TIME_LIMIT.as_secs());
        let explain = |error| match error {
            mpsc::RecvTimeoutError::Timeout => silent,
            mpsc::RecvTimeoutError::Disconnected => "the connection broke".to_owned(),
        };
        answer.recv_timeout(TIME_LIMIT).map_err(explain)?
    });
    let url = url.to_owned();
    answer.map_err(|reason| DeviceError::Connection { url, reason })
}

fn open(url: &str, token: Option<String>) -> Result<Vec<Device>, String> {
    let address = url.trim_start_matches("ws://").trim_end_matches('/');
    let addresses = address.to_socket_addrs();
    let addresses = addresses.map_err(|error| format!("expected ws://HOST:PORT ({error})"))?;
    // Burn would try a closed port for 16 seconds.
    TcpStream::connect(&*addresses.collect::<Vec<_>>())
        .map_err(|error| format!("{error}. Is the server running?"))?;

    let url = format!("ws://{address}");
    let host = RemoteHost::websocket(&url);
    let host = host.with_credential(token.unwrap_or_default());
    let explain = |error| match error {
        ConnectError::Unauthorized => "the token is wrong or missing".to_owned(),
        other => other.to_string(),
    };
    let count = host.devices().map_err(explain)?.into_vec().len();
    let open_one = |index: usize| {
        let device = Device::remote_options(&host).device_index(index).init();
        let device = device.map_err(explain)?;
        introduce(&device, url.clone()).map(|()| device)
    };
    (0..count).map(open_one).collect()
}

fn introduce(device: &Device, url: String) -> Result<(), String> {
    let remote = as_remote(device).ok_or("the device is not remote")?;
    let spec = burn_amp_core::extension::vector(DESCRIPTION_BYTES, DType::I32);
    let text = read_words(send(&remote, DESCRIBE, &[], Vec::new(), vec![spec]).remove(0)).or(Err(
        "it closed the connection. Either it is not burn-amp's server, or this process has lost an \
         earlier connection to it, which Burn cannot open again",
    ))?;
    let text: Vec<u8> = text.into_iter().map(|byte| byte as u8).collect();
    let unreadable = |error: serde_json::Error| format!("its description is unreadable: {error}");
    let (protocol, host): (u32, Value) = serde_json::from_slice(&text).map_err(unreadable)?;
    if protocol != PROTOCOL {
        return Err(format!(
            "it speaks version {protocol} of burn-amp's protocol, and this program version \
             {PROTOCOL}. Use the same release on both sides"
        ));
    }
    let host: Host = serde_json::from_value(host).map_err(unreadable)?;
    burn_amp_core::served::add(device, host.ops.clone());
    Host { url, ..host }.remember(remote);
    Ok(())
}
