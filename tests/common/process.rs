//! Child processes whose output is kept, and which end with the test.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::eventually;

/// Returns whether the process was there.
pub fn send_signal(pid: u32, signal: Signal) -> bool {
    kill(Pid::from_raw(pid as i32), signal).is_ok()
}

/// A zombie is not.
pub fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("State:\tZ"))
}

pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let to = |file: &NamedTempFile| file.as_file().try_clone().unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(to(&stdout))
            .stderr(to(&stderr))
            .spawn()
            .unwrap();
        Self {
            child,
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        assert!(send_signal(self.pid(), signal));
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    /// Waits for a whole line of stdout that has `text`, and returns what follows that.
    #[track_caller]
    pub fn await_line(&self, text: &str) -> String {
        eventually(&format!("it prints {text:?}"), || {
            let (was_alive, stdout) = (is_alive(self.pid()), self.stdout());
            let rest = stdout
                .split_once(text)
                .and_then(|(_, rest)| rest.split_once('\n'));
            assert!(
                was_alive || rest.is_some(),
                "it ended without printing {text:?}"
            );
            rest.map(|(rest, _)| rest.to_owned())
        })
    }

    #[track_caller]
    pub fn await_exit(&mut self) -> ExitStatus {
        eventually("it exits", || self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!(
                "--- process {}\n{}{}",
                self.pid(),
                self.stdout(),
                self.stderr()
            );
        }
    }
}
