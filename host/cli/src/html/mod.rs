//! What the pages share. A page is one file, with its style and its SVG inline and no script.
//!
//! All markup goes through `maud`, which escapes whatever it is given, so text from a trace stays text.

mod axis;

use std::fmt::Display;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use self::axis::{Axis, Pixels};

/// The width that every drawing is laid out in. The browser scales it to the window.
pub const WIDTH: Pixels = Pixels(960.0);

pub fn write(path: &Path, page: Markup) -> Result<()> {
    fs::write(path, page.into_string()).with_context(|| format!("cannot write {}", path.display()))
}

pub fn page(title: &str, subtitle: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                p.note { (subtitle) }
                (body)
            }
        }
    }
}

/// A headline figure, for a `dl.figures`. `colour` is the class that draws the same thing in a chart.
pub fn figure(colour: &str, label: &str, value: impl Display, note: &str) -> Markup {
    html! {
        div class=(colour) {
            dt { (label) }
            dd.value { (value) }
            dd.note { (note) }
        }
    }
}

/// A drawing, with a `description` for those who cannot see it.
pub fn drawing(height: Pixels, description: &str, shapes: Markup) -> Markup {
    html! {
        div.drawing {
            svg viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label=(description) { (shapes) }
        }
    }
}
