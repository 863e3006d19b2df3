//! `ballast manual`: man pages and shell completions, made from the command line's own definition.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use std::{fs, path::Path};

/// Writes them under `share`, where a package has them under `/usr/share`.
pub(super) fn write(mut command: Command, share: &Path) -> Result<()> {
    for (shell, place) in [
        (Shell::Bash, "bash-completion/completions/ballast"),
        (Shell::Zsh, "zsh/vendor-completions/_ballast"),
        (Shell::Fish, "fish/vendor_completions.d/ballast.fish"),
    ] {
        let path = share.join(place);
        fs::create_dir_all(path.with_file_name(""))?;
        clap_complete::generate(shell, &mut command, "ballast", &mut fs::File::create(path)?);
    }
    fs::create_dir_all(share.join("man/man1"))?;
    Ok(clap_mangen::generate_to(command, share.join("man/man1"))?)
}
