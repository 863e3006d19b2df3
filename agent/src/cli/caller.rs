//! The user who typed `sudo`. The job and its files are theirs, not root's.

use crate::kernel::child::{self, Credentials};
use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid, User};
use std::{env, ffi::CString, os::unix::process::CommandExt, process::Command, thread};

pub(super) struct Caller {
    pub(super) credentials: Credentials,
    account: Option<User>,
}

impl Caller {
    /// `None` unless this process is root on behalf of somebody else.
    pub(super) fn find() -> Result<Option<Self>> {
        if !Uid::effective().is_root() || env::var_os("SUDO_UID").is_none() {
            return Ok(None);
        }
        let number = |name| {
            let value = env::var(name).unwrap_or_default();
            value
                .parse()
                .with_context(|| format!("cannot tell who called sudo: {name} is {value:?}"))
        };
        let (uid, gid) = (Uid::from_raw(number("SUDO_UID")?), Gid::from_raw(number("SUDO_GID")?));
        let account = User::from_uid(uid).with_context(|| format!("cannot look up user {uid}"))?;
        let groups = match &account {
            Some(account) => unistd::getgrouplist(&CString::new(account.name.as_str())?, gid)?,
            None => vec![gid],
        };
        Ok((!uid.is_root())
            .then_some(Self { credentials: Credentials { uid, gid, groups }, account }))
    }

    /// Runs this command anew as the caller, with no way back to root.
    pub(super) fn start_over(self) -> Result<()> {
        let mut command = Command::new(env::current_exe()?);
        self.restore_environment(command.args(env::args_os().skip(1)));
        child::inherit_present_state(&mut command, Some(self.credentials))?;
        Err(command.exec()).context("cannot become the user who called sudo")
    }

    /// Undoes what sudo did to the variables that say who the user is.
    pub(super) fn restore_environment(&self, command: &mut Command) {
        if let Some(User { name, dir, .. }) = &self.account {
            command.env("HOME", dir).env("USER", name).env("LOGNAME", name);
        }
    }
}

/// Does `work` on files with the caller's rights, if there is a caller.
pub(super) fn on_behalf<T: Send>(
    caller: Option<&Credentials>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let Some(credentials) = caller else { return work() };
    thread::scope(|scope| {
        let worker = scope.spawn(|| credentials.take_on_for_files().and_then(|()| work()));
        crate::join(worker)
    })
}
