//! `tpud manuals`.

use std::{fs, path::PathBuf};

use anyhow::Context;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder laid out like /usr/share, such as ~/.local/share
    folder: PathBuf,
}

pub fn run(mut command: clap::Command, Arguments { folder }: Arguments) -> anyhow::Result<()> {
    let subfolder = |name: &str| {
        let path = folder.join(name);
        fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display())).map(|()| path)
    };
    clap_mangen::generate_to(command.clone(), subfolder("man/man1")?)?;
    for (shell, place, file) in [
        (Shell::Bash, "bash-completion/completions", "tpud"),
        (Shell::Zsh, "zsh/vendor-completions", "_tpud"),
        (Shell::Fish, "fish/vendor_completions.d", "tpud.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "tpud", &mut script);
        fs::write(subfolder(place)?.join(file), script)?;
    }
    Ok(())
}
