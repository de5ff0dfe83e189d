//! Time and memory, as the device reports them.

use std::time::Instant;

use anyhow::{Context, Result};
use burn::tensor::{DType, Device, ProfileDuration, ProfileOptions, Tensor, capture, read_sync};
use serde::Serialize;

use crate::cases::Named;

/// A wall-clock time is the median of this many rounds of runs.
const ROUNDS: usize = 5;

pub trait Run: Fn() -> Vec<Named> + Copy + Send {}

impl<R: Fn() -> Vec<Named> + Copy + Send> Run for R {}

#[derive(Serialize)]
pub struct GpuTimes {
    gpu_fwd_ms: f64,
    gpu_fwd_bwd_ms: f64,
    gpu_by: &'static str,
    wall_fwd_bwd_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    wall_graph_fwd_bwd_ms: Option<f64>,
}

pub struct Timer<'a> {
    device: &'a Device,
    warm_ups: usize,
    runs: usize,
}

impl<'a> Timer<'a> {
    pub fn new(device: &'a Device, warm_ups: usize, runs: usize) -> Self {
        Self { device, warm_ups, runs }
    }

    pub fn eager_ms(&self, run: impl Run) -> Result<f64> {
        self.median_ms(None, run)
    }

    /// GPU time alone, or `None` on the CPU. Each figure includes the fill of one element, with
    /// which Burn starts a backward or frees a graph.
    pub fn gpu_times(&self, forward: impl Run, both: impl Run) -> Result<Option<GpuTimes>> {
        let Some(Memory { largest_buffer, .. }) = memory(self.device) else { return Ok(None) };
        // Far more than any cache holds: while it is read, the host gets ahead of the GPU.
        let columns = largest_buffer.min(1 << 30) as usize / size_of::<f32>() / 1024;
        let ballast = Tensor::<2>::ones([1024, columns], (self.device, DType::F32));
        self.device.sync()?;

        let wall_fwd_bwd_ms = self.wall_ms(both)?;
        if let Some([gpu_fwd_ms, _]) = self.graph_ms(&ballast, forward)?
            && let Some([gpu_fwd_bwd_ms, wall]) = self.graph_ms(&ballast, both)?
        {
            let (gpu_by, wall_graph_fwd_bwd_ms) = ("graph", Some(wall));
            return Ok(Some(GpuTimes {
                gpu_fwd_ms,
                gpu_fwd_bwd_ms,
                gpu_by,
                wall_fwd_bwd_ms,
                wall_graph_fwd_bwd_ms,
            }));
        }
        eprintln!("no graph was captured, so the GPU times include any wait for the host");
        Ok(Some(GpuTimes {
            gpu_fwd_ms: self.median_ms(Some(&ballast), forward)?,
            gpu_fwd_bwd_ms: self.median_ms(Some(&ballast), both)?,
            gpu_by: "timestamps",
            wall_fwd_bwd_ms,
            wall_graph_fwd_bwd_ms: None,
        }))
    }

    /// The GPU's time for a replay, and the wall clock's.
    fn graph_ms(&self, ballast: &Tensor<2>, run: impl Run) -> Result<Option<[f64; 2]>> {
        let mut graph = capture(self.device, run);
        if !graph.is_hardware() {
            return Ok(None);
        }
        let mut replay = || {
            // SAFETY: `run` borrows the inputs for longer than the graph lives, the graph holds its
            // outputs and scratch, only this thread uses the device, and both timers end with a sync.
            unsafe { graph.replay() };
        };
        Ok(Some([self.median_ms(Some(ballast), &mut replay)?, self.wall_ms(replay)?]))
    }

    /// The time for each run of a round that is waited for at its end, as in a training loop. A
    /// timestamp would make the caller wait for Burn's and CubeCL's threads at every run.
    fn wall_ms<O>(&self, mut run: impl FnMut() -> O) -> Result<f64> {
        let round = |_| {
            let start = Instant::now();
            // Each result outlives the next run, or it could be skipped.
            let _last = (0..self.runs).fold(None, |_previous, _| Some(run()));
            self.device.sync()?;
            Ok(start.elapsed().as_secs_f64() * 1e3 / self.runs as f64)
        };
        Ok(median((0..ROUNDS).map(round).collect::<Result<_>>()?))
    }

    /// Queues every run before waiting for any. Reading `ballast` first evicts the L2 cache.
    fn median_ms<O: Send + 'static>(
        &self,
        ballast: Option<&Tensor<2>>,
        mut run: impl FnMut() -> O + Send,
    ) -> Result<f64> {
        let mut windows = Vec::new();
        for _ in 0..self.warm_ups + self.runs {
            if let Some(ballast) = ballast {
                self.window(|| ballast.clone().sum_dim(0))?;
            }
            windows.push(self.window(&mut run)?);
        }
        self.device.sync()?;
        let milliseconds = |window: ProfileDuration| {
            let ticks = read_sync(window.resolve()).context("the device gave no timestamps")?;
            Ok(ticks.duration().as_secs_f64() * 1e3)
        };
        Ok(median(windows.into_iter().skip(self.warm_ups).map(milliseconds).collect::<Result<_>>()?))
    }

    /// Launches all of `run` between two timestamps. Its result lives until then, or it could be skipped.
    fn window<O: Send + 'static>(&self, run: impl FnOnce() -> O + Send) -> Result<ProfileDuration> {
        Ok(self.device.profile_with(ProfileOptions::default().flush(), run)?.1)
    }
}

/// The most that `run` adds to the bytes in use on a GPU, or `None` on the CPU.
///
/// CubeCL keeps no such mark. So `run` allocates from the persistent pool, which gives each buffer
/// its exact size, reuses it for that size alone and releases nothing. The pool's growth is never
/// less than the true peak, and exceeds it only by freed scratch whose size was not needed again.
pub fn peak_bytes(device: &Device, run: impl Run) -> Result<Option<u64>> {
    device.sync()?;
    device.memory_cleanup();
    let Some(before) = memory(device) else { return Ok(None) };
    let results = device.memory_persistent_allocations((), move |()| run());
    device.sync()?;
    let growth = memory(device).map(|after| after.persistent - before.persistent);
    drop(results);
    device.sync()?;
    device.memory_cleanup();
    Ok(growth)
}

struct Memory {
    largest_buffer: u64,
    /// The size of the persistent pool.
    persistent: u64,
}

fn memory(device: &Device) -> Option<Memory> {
    match device.as_dispatch() {
        #[cfg(feature = "gpu")]
        burn::backend::DispatchDevice::Cube(device) => {
            let client = device.client();
            let streams = client.memory_report(cubecl::MemoryScope::Device).streams;
            Some(Memory {
                largest_buffer: client.properties().memory.max_page_size,
                persistent: streams.iter().map(|stream| stream.pools.persistent.usage.bytes_reserved).sum(),
            })
        }
        _ => None,
    }
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    rounded(times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]))
}

pub fn rounded(milliseconds: f64) -> f64 {
    (milliseconds * 1e4).round() / 1e4
}
