//! `tpud top`.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::ensure;
use crossterm::{
    cursor,
    event::{Event, EventStream, KeyCode, KeyEvent, KeyModifiers},
    execute, queue,
    terminal::{self, Clear, ClearType},
};
use futures_util::{Stream, StreamExt, stream};
use itertools::Itertools;
use tokio::signal::unix::{SignalKind, signal};
use tonic::Status;
use tpud_api::v1;
use tpud_client::Client;
use tpud_core::text;

use super::{
    output,
    render::{self, overview::Overview},
    session::Options,
};

/// A poll that finds nothing new costs the daemon next to nothing.
const REFRESH: Duration = Duration::from_millis(250);
const MOST_LEASES: i32 = 500;

/// A daemon's latest picture, and what has gone wrong since.
#[derive(Default)]
struct Panel {
    picture: String,
    trouble: Option<anyhow::Error>,
}

pub async fn run(options: Options) -> anyhow::Result<ExitCode> {
    ensure!(io::stdout().is_terminal() && !options.json, "top needs a terminal; `tpud status` prints the same once");
    let daemons = options.each_daemon();
    let mut panels = daemons.iter().map(|_| Panel::default()).collect_vec();
    let mut news = stream::select_all(
        daemons.iter().enumerate().map(|(place, it)| Box::pin(follow(it).map(move |news| (place, news)))),
    );
    if let [only] = &mut panels[..] {
        only.picture = news.select_next_some().await.1?;
    }
    let _screen = Screen::enter()?;
    let mut keys = EventStream::new();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut scrolled = 0usize;
    loop {
        let page = match &panels[..] {
            [only] => draw(&only.picture, &mut scrolled, only.trouble.as_ref())?,
            several => {
                let section = |(daemon, panel): (&Options, &Panel)| {
                    render::section(&daemon.label(), panel.trouble.as_ref().map_or(Ok(&panel.picture), Err))
                };
                draw(&daemons.iter().zip(several).map(section).join("\n"), &mut scrolled, None)?
            }
        };
        let event = tokio::select! {
            (place, news) = news.select_next_some() => {
                match news {
                    Ok(picture) => panels[place] = Panel { picture, trouble: None },
                    Err(error) => panels[place].trouble = Some(error),
                }
                continue;
            }
            _ = terminate.recv() => return Ok(ExitCode::SUCCESS),
            event = keys.next() => event.transpose()?,
        };
        let Some(Event::Key(KeyEvent { code, modifiers, .. })) = event else { continue };
        scrolled = match code {
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(ExitCode::SUCCESS),
            KeyCode::Char('c' | 'd') if modifiers == KeyModifiers::CONTROL => return Ok(ExitCode::SUCCESS),
            KeyCode::Down | KeyCode::Char('j') => scrolled + 1,
            KeyCode::Up | KeyCode::Char('k') => scrolled.saturating_sub(1),
            KeyCode::PageDown | KeyCode::Char(' ') => scrolled + page,
            KeyCode::PageUp => scrolled.saturating_sub(page),
            _ => scrolled,
        };
    }
}

/// Each daemon has its own pace, so that one which is stuck holds up no other.
fn follow(daemon: &Options) -> impl Stream<Item = anyhow::Result<String>> {
    async_stream::stream! {
        let mut last: Option<View> = None;
        loop {
            let refreshed = match last.take() {
                Some(mut view) => view.poll().await.map(|()| view).map_err(Into::into),
                // After trouble it may be another daemon, with another topology.
                None => View::fetch(daemon).await,
            };
            yield refreshed.map(|view| last.insert(view).text());
            tokio::time::sleep(REFRESH).await;
        }
    }
}

struct View {
    client: Client,
    overview: Overview,
    inventory: v1::GetInventoryResponse,
    leases: Vec<v1::Lease>,
}

impl View {
    async fn fetch(daemon: &Options) -> anyhow::Result<Self> {
        let client = daemon.connect().await?.client;
        let overview =
            Overview::new(client.topology().get_topology(v1::GetTopologyRequest::default()).await?.get_ref());
        let mut view = Self { client, overview, inventory: Default::default(), leases: Vec::new() };
        view.poll().await?;
        Ok(view)
    }

    async fn poll(&mut self) -> Result<(), Status> {
        let client = &self.client;
        let request = v1::GetInventoryRequest { known_revision: self.inventory.revision };
        let inventory = client.inventory().get_inventory(request).await?.into_inner();
        // Renewals move a lease's expiry without making a new revision.
        let request = v1::ListLeasesRequest { page_size: MOST_LEASES, ..Default::default() };
        if !inventory.stale {
            self.leases = client.leases().list_leases(request).await?.into_inner().leases;
        }
        self.inventory.stale = inventory.stale;
        if !inventory.unchanged {
            self.inventory = inventory;
        }
        Ok(())
    }

    fn text(&self) -> String {
        self.overview.draw(&self.inventory, &self.leases)
    }
}

/// Returns how many lines fit.
fn draw(text: &str, scrolled: &mut usize, trouble: Option<&anyhow::Error>) -> io::Result<usize> {
    let page = usize::from(terminal::size()?.1).saturating_sub(1);
    let hidden = text.lines().count().saturating_sub(page);
    *scrolled = hidden.min(*scrolled);
    let footer = match trouble {
        Some(error) => format!("OUT OF DATE: {}", text::printable(&output::explain(error))),
        None if hidden > 0 => format!("q quits. Arrows scroll; {} more below.", hidden - *scrolled),
        None => "q quits.".to_owned(),
    };

    let has_colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let mut frame = Vec::new();
    let lines = text.lines().skip(*scrolled).chain(std::iter::repeat("")).take(page).chain([footer.as_str()]);
    for (line, row) in lines.zip(0..) {
        queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
        if has_colour {
            write!(frame, "{line}")?;
        } else {
            write!(frame, "{}", anstream::adapter::strip_str(line))?;
        }
    }
    io::stdout().write_all(&frame)?;
    io::stdout().flush().map(|()| page)
}

/// Puts the terminal back as it was when dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide).map(|()| Self)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no putting back.
        let _ = execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
