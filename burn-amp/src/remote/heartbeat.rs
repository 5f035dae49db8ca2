//! Notices a server that has stopped answering. Its system keeps the connection open, so Burn only waits.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use crate::notice::warn;

const INTERVAL: Duration = Duration::from_secs(3);
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// The URL of each server that is watched, and whether it is silent.
fn servers() -> MutexGuard<'static, BTreeMap<String, bool>> {
    static SERVERS: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());
    burn_amp_core::lock(&SERVERS)
}

pub fn is_silent(url: &str) -> bool {
    servers().get(url) == Some(&true)
}

/// Watches until the server ends, which Burn does notice.
pub fn start(url: String) {
    if !servers().contains_key(&url) {
        servers().insert(url.clone(), false);
        _ = std::thread::Builder::new().spawn(move || watch(&url));
    }
}

fn watch(url: &str) {
    loop {
        std::thread::sleep(INTERVAL);
        let silent = match ping(url.trim_start_matches("ws://")) {
            Ok(()) => false,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => break,
            Err(_) => true,
        };
        if silent && !is_silent(url) {
            warn(&format!(
                "the server at {url} has not answered within {} seconds, and this program is waiting for it. \
                 See whether its process is suspended, or the network is down",
                TIME_LIMIT.as_secs()
            ));
        }
        servers().insert(url.to_owned(), silent);
    }
    servers().remove(url);
}

/// Any answer will do. It comes from another thread than the one that runs operations.
fn ping(address: &str) -> io::Result<()> {
    let mut stream = Err(ErrorKind::NotFound.into());
    for address in address.to_socket_addrs()? {
        stream = stream.or_else(|_: io::Error| TcpStream::connect_timeout(&address, TIME_LIMIT));
    }
    let mut stream = stream?;
    stream.set_read_timeout(Some(TIME_LIMIT))?;
    stream.write_all(b"HEAD / HTTP/1.0\r\n\r\n")?;
    stream.read_to_end(&mut Vec::new()).map(drop)
}
