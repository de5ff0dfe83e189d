//! Turns SIGINT, SIGTERM and SIGHUP into a request that a run answers between two steps.

use std::{
    io,
    sync::{
        Arc, LazyLock, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::Error;

/// A handler cannot be taken back, so these are installed once, and do the usual while nobody listens.
static HANDLERS: LazyLock<io::Result<Handlers>> = LazyLock::new(Handlers::install);

struct Handlers {
    received: Arc<AtomicUsize>,
    /// Whether SIGINT ends the process at once, and whether the others do.
    are_fatal: [Arc<AtomicBool>; 2],
    listeners: Mutex<usize>,
}

impl Handlers {
    fn install() -> io::Result<Self> {
        let (received, are_fatal) =
            (Arc::<AtomicUsize>::default(), [(); 2].map(|()| Arc::new(AtomicBool::new(true))));
        for signal in [SIGINT, SIGTERM].into_iter().chain(hangup()) {
            let is_fatal = &are_fatal[usize::from(signal != SIGINT)];
            flag::register_conditional_default(signal, is_fatal.clone())?;
            flag::register_usize(signal, received.clone(), signal as usize)?;
        }
        // Someone who presses Ctrl-C twice means it, but a launcher may well repeat the others.
        flag::register(SIGINT, are_fatal[0].clone())?;
        Ok(Self { received, are_fatal, listeners: Mutex::new(0) })
    }

    fn count(&self, change: isize) {
        let mut listeners = self.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        if *listeners == 0 {
            self.received.store(0, SeqCst);
        }
        *listeners = listeners.saturating_add_signed(change);
        self.are_fatal.iter().for_each(|is_fatal| is_fatal.store(*listeners == 0, SeqCst));
    }
}

/// SIGHUP, unless the process was told to ignore it, as by `nohup`.
#[cfg(unix)]
fn hangup() -> Option<i32> {
    // SAFETY: all zeros are a valid `sigaction`. Given no new action, the call only writes the current one to it.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    };
    (!is_ignored).then_some(libc::SIGHUP)
}

#[cfg(not(unix))]
fn hangup() -> Option<i32> {
    None
}

pub(super) struct Listener(&'static Handlers);

impl Listener {
    pub fn new() -> Result<Self, Error> {
        let handlers = HANDLERS.as_ref();
        let handlers =
            handlers.map_err(|error| Error::unsupported("Run", format!("cannot catch signals: {error}")))?;
        handlers.count(1);
        Ok(Self(handlers))
    }

    /// The last signal's number, or 0.
    pub fn received(&self) -> usize {
        self.0.received.load(SeqCst)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.count(-1);
    }
}
