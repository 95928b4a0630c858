//! `run`: starts local ranks, hosts their rendezvous server, and terminates the job if one fails.
//!
//! It uses two processes. The *launcher* is the one that the user started; the *supervisor* is its
//! child and the ranks' parent. If either is killed, the other kills the remaining processes.

mod affinity;
mod options;
mod processes;
mod procfs;
mod roles;
mod signals;
mod supervisor;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use hetu_core::{Error, Result, os};

pub use options::Options;
use procfs::Pid;
use signals::{SignalSet, SignalSource};
use supervisor::Supervisor;

pub fn launch_job(options: &Options) -> Result<ExitCode> {
    let (signals, launcher_pid) = (SignalSet::block_handled_signals(), std::process::id());
    // Children survive `exec`, so a shell may have passed some on, as it does for `> >(tee log)`.
    let mut inherited_children = procfs::list_own_children();
    processes::become_subreaper();
    // SAFETY: the process is still single-threaded, so the child inherits no held lock.
    let exit_code = match unsafe { libc::fork() } {
        -1 => return Err(Error::from_errno("forking the supervisor")),
        0 => {
            inherited_children.clear();
            // A signal sent by name to both processes would count as sent to the process group.
            processes::set_process_name(c"supervisor");
            processes::become_subreaper();
            processes::set_parent_death_signal(libc::SIGTERM, launcher_pid)
                .map_err(|cause| Error::from_io("setting the parent-death signal", cause))?;
            Supervisor::start_job(options, signals, launcher_pid).map(Supervisor::wait_for_job)
        }
        supervisor_pid => Ok(relay_signals(signals, supervisor_pid)),
    };
    let is_exempt = |pid| inherited_children.contains(&pid);
    processes::kill_descendants(is_exempt, processes::describe_process, "the launcher is exiting");
    exit_code.map(ExitCode::from)
}

/// Relays signals to the supervisor until it exits, and returns its exit code.
fn relay_signals(signals: SignalSet, supervisor_pid: Pid) -> u8 {
    loop {
        // The terminal signals the supervisor directly.
        if let Some(signal) = signals.wait_for_signal(None)
            && signal.source != SignalSource::Terminal
        {
            signals::relay_signal(supervisor_pid, signal.number);
        }
        let exited = processes::reap_children().find(|&(pid, _)| pid == supervisor_pid);
        if let Some((_, status)) = exited {
            if status.signal().is_some() {
                os::print_diagnostic(&format_args!(
                    "the supervisor has died ({status}), which kills all ranks"
                ));
            }
            return processes::get_exit_code(status);
        }
    }
}
