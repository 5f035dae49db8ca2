//! Stream capture and graphs. While a stream is captured its work is kept and not run, and whatever would allocate, free or wait is a
//! fault. The capture is always CUDA's global one, so that holds on every thread.

use std::collections::HashMap;
use std::ffi::{c_uint, c_ulonglong};

use super::cuda::{Out, Status, done};
use super::streams::{Side, Work};
use super::{Driver, current};
use crate::Result;
use crate::settings::SETTINGS;

const GLOBAL_MODE: c_uint = 0;
const KERNEL_NODE: c_uint = 0;
const COPY_NODE: c_uint = 1;
const NO_GRAPH: &str = "the graph does not exist";

/// One stream's work, in order.
#[derive(Clone, Default)]
struct Graph {
    device: usize,
    nodes: Vec<Work>,
}

#[derive(Default)]
pub struct State {
    /// By their streams.
    captures: HashMap<usize, Graph>,
    graphs: HashMap<usize, Graph>,
    executables: HashMap<usize, Graph>,
}

impl State {
    /// Fails if any stream is being captured.
    pub fn forbid(&self, call: &str) -> Result<()> {
        match self.captures.is_empty() {
            true => Ok(()),
            false => Err(format!("{call} is illegal during a capture")),
        }
    }

    /// Fails if `stream` is being captured.
    pub fn forbid_on(&self, stream: usize, call: &str) -> Result<()> {
        match self.captures.contains_key(&stream) {
            true => Err(format!(
                "{call} is illegal on a stream that is being captured"
            )),
            false => Ok(()),
        }
    }

    /// Hands `work` back, unless `stream` is being captured.
    pub fn keep(&mut self, stream: usize, work: Work) -> Result<Option<Work>> {
        let Some(graph) = self.captures.get_mut(&stream) else {
            return Ok(Some(work));
        };
        match &work {
            Work::Copy(it) if matches!(it.from.0, Side::Staged(_)) => {
                return Err("a copy from pageable memory is illegal during a capture".into());
            }
            Work::Launch(_) | Work::Copy(_) => graph.nodes.push(work),
            Work::Wait(_) => {
                return Err("a captured stream waits for an event from outside its capture".into());
            }
            _ => return Err("it cannot capture a transfer of NCCL's".into()),
        }
        Ok(None)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: c_uint) -> Status {
    done(|driver| {
        if mode != GLOBAL_MODE {
            return Err(format!("it does not know capture mode {mode}"));
        }
        driver.graphs.forbid_on(stream, "beginning a capture")?;
        let (device, nodes) = (driver.stream(stream)?.device, Vec::new());
        driver
            .graphs
            .captures
            .insert(stream, Graph { device, nodes });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    done(|driver| {
        let captured = driver.graphs.captures.remove(&stream);
        let captured = captured.ok_or("the stream is not being captured")?;
        let handle = *graph.write(driver.new_handle());
        driver.graphs.graphs.insert(handle, captured);
        Ok(())
    })
}

/// A node's handle is its graph's, with its place in the low half.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGraphGetNodes(
    graph: usize,
    nodes: *mut usize,
    count: &mut usize,
) -> Status {
    done(|driver| {
        let len = driver
            .graphs
            .graphs
            .get(&graph)
            .ok_or(NO_GRAPH)?
            .nodes
            .len();
        *count = if nodes.is_null() {
            len
        } else {
            len.min(*count)
        };
        for at in (0..*count).filter(|_| !nodes.is_null()) {
            // SAFETY: the caller has room for `count` nodes.
            unsafe { nodes.add(at).write(graph << 32 | at) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphNodeGetType(node: usize, kind: Out<c_uint>) -> Status {
    done(|driver| {
        let graph = driver.graphs.graphs.get(&(node >> 32)).ok_or(NO_GRAPH)?;
        kind.write(
            match graph
                .nodes
                .get(node & 0xffff_ffff)
                .ok_or("the node does not exist")?
            {
                Work::Launch(_) => KERNEL_NODE,
                _ => COPY_NODE,
            },
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<usize>,
    graph: usize,
    flags: c_ulonglong,
) -> Status {
    done(|driver| {
        if flags != 0 {
            return Err(format!("it does not know the graph flags {flags}"));
        }
        let copy = driver.graphs.graphs.get(&graph).ok_or(NO_GRAPH)?.clone();
        let handle = *executable.write(driver.new_handle());
        driver.graphs.executables.insert(handle, copy);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: usize) -> Status {
    done(|driver| {
        Ok(driver
            .graphs
            .graphs
            .remove(&graph)
            .map(drop)
            .ok_or(NO_GRAPH)?)
    })
}

/// What has been launched of it still runs.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: usize) -> Status {
    done(|driver| {
        Ok(driver
            .graphs
            .executables
            .remove(&executable)
            .map(drop)
            .ok_or(NO_GRAPH)?)
    })
}

fn nodes_for(driver: &mut Driver, executable: usize, stream: usize) -> Result<&[Work]> {
    driver.graphs.forbid_on(stream, "using a graph")?;
    let device = driver.stream(stream)?.device;
    let graph = driver.graphs.executables.get(&executable).ok_or(NO_GRAPH)?;
    match [device, current()?] == [graph.device; 2] {
        true => Ok(&graph.nodes),
        false => Err("the graph was captured on another device".into()),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphUpload(executable: usize, stream: usize) -> Status {
    done(|driver| nodes_for(driver, executable, stream).map(drop))
}

/// Its kernels have the arguments that they were captured with, and its copies read the host's memory anew.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> Status {
    done(|driver| {
        let nodes = nodes_for(driver, executable, stream)?;
        let nodes = if SETTINGS.empty_launches {
            Vec::new()
        } else {
            nodes.to_vec()
        };
        driver.stream(stream)?.queue.extend(nodes);
        driver.count("graph launches", 1);
        Ok(())
    })
}
