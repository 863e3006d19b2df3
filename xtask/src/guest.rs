//! An emulated machine of 8 CPUs (2 NUMA nodes of 2 cores of 2 threads) that runs one script.
//!
//! Its root is the host's, read-only, under a layer in memory. It has no network but loopback.

use crate::{kernels::Kernel, mpi, shell};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};
use xshell::cmd;

/// Where the guest sees the directory that it shares with the host. The script starts there.
pub const EXCHANGE: &str = "/exchange";

const INIT: &str = include_str!("guest-init.sh");
const MACHINE: &str = "-accel tcg,thread=multi -cpu Nehalem -nodefaults -nic none -display none -no-reboot \
    -m 4G -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
const EIGHT_CPUS: &str = "-smp 8,sockets=2,cores=2,threads=2 \
    -object memory-backend-ram,id=m0,size=2G -object memory-backend-ram,id=m1,size=2G \
    -numa node,cpus=0-3,memdev=m0 -numa node,cpus=4-7,memdev=m1";
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet loglevel=4 panic=-1 softlockup_panic=1 mitigations=off tsc=nowatchdog";
/// A guest that gives no sign of life for this long is frozen, or has said its last words.
const SILENCE: Duration = Duration::from_secs(30);
/// The kernel patches its own code through a short-lived `int3`, as it does to turn a tracepoint on.
/// If one of QEMU's threads translates the code just then, it can keep the `int3` for good, and the
/// kernel panics at an address that holds none. An emulated CPU can also lock up, and the whole
/// machine freeze. Only these earn another boot, and a fault that comes every time still fails.
const MACHINE_FAULTS: [&str; 4] =
    [" int3: 0000 [#1]", "BUG: soft lockup", "detected stall", FROZEN];
const FROZEN: &str = "the machine froze";
const BOOTS: u32 = 4;

/// What to boot.
pub struct Guest<'a> {
    /// The kernel, which must have been fetched.
    pub kernel: Kernel,
    /// A directory that both sides can write to.
    pub exchange: &'a Path,
    /// After this long the guest is killed. Without a limit it gets the terminal.
    pub limit: Option<Duration>,
}

impl Guest<'_> {
    /// Runs `script` with bash as root, and fails unless that succeeds.
    pub fn run(&self, script: &str) -> Result<()> {
        self.run_on(EIGHT_CPUS, script)
    }

    /// The same on four plain cores, which take less of the host.
    pub fn run_on_four_cores(&self, script: &str) -> Result<()> {
        self.run_on("-smp 4,sockets=1,cores=4", script)
    }

    fn run_on(&self, cpus: &str, script: &str) -> Result<()> {
        let shell = shell()?;
        let given = shell.read_dir(self.exchange)?;
        for _ in 1..BOOTS {
            match self.boot(cpus, script) {
                Err(error) if MACHINE_FAULTS.iter().any(|it| error.to_string().contains(it)) => {
                    eprintln!("Booting again, since the guest's kernel stopped: {error}");
                    let left = shell.read_dir(self.exchange)?.into_iter();
                    left.filter(|it| !given.contains(it))
                        .try_for_each(|it| shell.remove_path(it))?;
                }
                result => return result,
            }
        }
        self.boot(cpus, script)
    }

    /// Waits for QEMU, and says whether it ended by itself.
    fn watch(&self, mut qemu: Child) -> Result<bool> {
        let mut last = (None, Instant::now());
        while qemu.try_wait()?.is_none() {
            let pulse = fs::read(self.exchange.join(".pulse")).ok();
            if pulse != last.0 {
                last = (pulse, Instant::now());
            } else if self.limit.is_some() && last.1.elapsed() > SILENCE {
                qemu.kill()?;
                return Ok(qemu.wait().map(|_| false)?);
            }
            thread::sleep(Duration::from_millis(100));
        }
        Ok(true)
    }

    fn boot(&self, cpus: &str, script: &str) -> Result<()> {
        let kernel = self.kernel.directory()?;
        ensure!(
            kernel.join("vmlinuz").exists(),
            "{:?} is not fetched: run `cargo xtask test`",
            self.kernel
        );
        let shell = shell()?;
        let scratch = shell.create_temp_dir()?;
        shell.change_dir(shell.create_dir(scratch.path().join("tree"))?);
        cmd!(shell, "cp -r /bin/busybox {kernel}/modules .").quiet().run()?;
        shell.write_file("init", INIT)?;
        fs::set_permissions(shell.current_dir().join("init"), fs::Permissions::from_mode(0o755))?;
        let files = cmd!(shell, "find .").read()?;
        let initrd = scratch.path().join("initrd");
        shell.write_file(
            &initrd,
            cmd!(shell, "cpio --create --format=newc --quiet").stdin(files).output()?.stdout,
        )?;

        // Probing for fabrics that are not there takes long under emulation.
        let transport = [
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,vader"),
            ("OMPI_MCA_plm_rsh_agent", "false"),
        ];
        let settings = mpi::ENVIRONMENT
            .iter()
            .chain(&transport)
            .map(|(name, value)| format!("export {name}={value}\n"));
        let (status, console) = (self.exchange.join(".status"), self.exchange.join("console.log"));
        shell.remove_path(&status)?;
        shell.write_file(
            self.exchange.join(".script"),
            settings.chain([script.to_owned()]).collect::<String>(),
        )?;

        let (mut qemu, limit) =
            (Command::new("qemu-system-x86_64"), self.limit.unwrap_or_default().as_secs());
        qemu.args(MACHINE.split_whitespace()).args(cpus.split_whitespace());
        let exchange = self.exchange.display().to_string().replace(',', ",,");
        qemu.args([
            "-virtfs",
            &format!("local,path={exchange},mount_tag=exchange,security_model=none"),
        ]);
        qemu.arg("-kernel").arg(kernel.join("vmlinuz")).arg("-initrd").arg(initrd);
        qemu.args(["-append", &format!("{KERNEL_OPTIONS} limit={limit}"), "-serial"]);
        match self.limit {
            Some(_) => qemu.arg(format!("file:{}", console.display())).stdin(Stdio::null()),
            None => qemu.args(["chardev:console", "-chardev", "stdio,id=console,signal=off"]),
        };
        let has_ended = self.watch(qemu.spawn().context("cannot start QEMU")?)?;
        let status =
            fs::read_to_string(status).unwrap_or("unknown: it crashed or ran out of time".into());
        let console = fs::read_to_string(console).unwrap_or_default();
        ensure!(has_ended || console.contains("out of time"), "{FROZEN}\n{console}");
        ensure!(status.trim() == "0", "the guest's status is {}\n{console}", status.trim());
        Ok(())
    }
}
