//! A picture of a run: its loss, its loss scale, its headroom and the steps that were skipped.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::tensor::Tensor;
use burn_amp::{Outcome, StepReport};
use plotters::coord::Shift;
use plotters::prelude::*;

const LINE: RGBColor = RGBColor(31, 95, 168);
const SKIPS: [(Outcome, &str, RGBColor); 3] = [
    (
        Outcome::BadLoss,
        "skipped: bad loss",
        RGBColor(247, 190, 190),
    ),
    (
        Outcome::Overflow,
        "skipped: overflow",
        RGBColor(245, 176, 65),
    ),
    (Outcome::Spike, "skipped: spike", RGBColor(190, 170, 225)),
];
const FONT: (&str, u32) = ("sans-serif", 16);
/// A longer run is drawn from every so many steps.
const MOST_POINTS: usize = 4000;

#[derive(Clone, Copy, PartialEq)]
enum Panel {
    Loss,
    /// Its axis is in powers of two.
    Scale,
    Headroom,
}

struct Point {
    step: f64,
    loss: f64,
    scale: f64,
    headroom: f64,
    outcome: Option<Outcome>,
}

pub struct Plot {
    path: PathBuf,
    points: Vec<Point>,
}

impl Plot {
    /// Fails now, not after the run, if the file cannot be written or holds something else than a picture.
    pub fn new(path: &Path) -> Result<Self> {
        let file = std::fs::File::options()
            .create(true)
            .append(true)
            .open(path);
        file.with_context(|| format!("cannot write {}", path.display()))?;
        let before = std::fs::read(path)?;
        ensure!(
            before.is_empty() || before.starts_with(b"<svg"),
            "{} holds something else than a plot. Choose another file",
            path.display()
        );
        let (path, points) = (path.to_owned(), Vec::new());
        Ok(Self { path, points })
    }

    pub fn add(&mut self, step: usize, loss: &Tensor<1>, report: StepReport) -> Result<()> {
        self.points.push(Point {
            step: step as f64,
            loss: loss.clone().try_into_scalar()?,
            scale: report.scale().into(),
            headroom: report.headroom_bits().map_or(f64::NAN, f64::from),
            outcome: report.outcome(),
        });
        Ok(())
    }

    pub fn draw(self) -> Result<()> {
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (860, 590)).into_drawing_area();
            page.fill(&WHITE)?;
            let (upper, lower) = page.split_vertically(270);
            let (middle, lower) = lower.split_vertically(148);
            self.panel(&upper, Panel::Loss)?;
            self.panel(&middle, Panel::Scale)?;
            self.panel(&lower, Panel::Headroom)?;
            page.present()?;
        }
        std::fs::write(&self.path, svg)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn panel(&self, area: &DrawingArea<SVGBackend, Shift>, panel: Panel) -> Result<()> {
        let (of_loss, is_last) = (panel == Panel::Loss, panel == Panel::Headroom);
        let (name, value): (_, fn(&Point) -> f64) = match panel {
            Panel::Loss => ("loss", |it| it.loss),
            Panel::Scale => ("loss scale", |it| it.scale.log2()),
            Panel::Headroom => ("headroom, bits", |it| it.headroom),
        };
        let finite = self.points.iter().map(value).filter(|it| it.is_finite());
        let (least, most) = (finite.clone().reduce(f64::min), finite.reduce(f64::max));
        let (low, high) = match of_loss {
            true => (0.0, 1.05 * most.unwrap_or(1.0).max(1e-6)),
            false => (least.unwrap_or(0.0) - 1.2, most.unwrap_or(0.0) + 1.2),
        };
        let first = self.points.first().map_or(0.0, |it| it.step);
        let mut chart = ChartBuilder::on(area)
            .margin(12)
            .x_label_area_size(if is_last { 44 } else { 20 })
            .y_label_area_size(84)
            .build_cartesian_2d(first..first + self.points.len().max(1) as f64, low..high)?;
        let label = |it: &f64| match panel {
            Panel::Loss => format!("{it:.2}"),
            Panel::Scale => format!("{}", it.exp2().round()),
            Panel::Headroom => format!("{it:.0}"),
        };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(FONT)
            .x_label_formatter(&|step| format!("{step:.0}"))
            .y_label_formatter(&label)
            .y_labels(if of_loss { 6 } else { 4 })
            .x_desc(if is_last { "step" } else { "" })
            .y_desc(name)
            .draw()?;

        for (outcome, name, colour) in SKIPS {
            let runs = self.points.chunk_by(|a, b| a.outcome == b.outcome);
            let bands = runs
                .filter(|run| run[0].outcome == Some(outcome))
                .map(|run| {
                    let corners = [(run[0].step, low), (run[0].step + run.len() as f64, high)];
                    Rectangle::new(corners, colour.filled())
                });
            let swatch =
                move |(x, y)| Rectangle::new([(x, y - 6), (x + 14, y + 6)], colour.filled());
            chart.draw_series(bands)?.label(name).legend(swatch);
        }
        let shown = self
            .points
            .iter()
            .step_by(self.points.len() / MOST_POINTS + 1);
        let shown: Vec<_> = shown.map(|it| (it.step + 0.5, value(it))).collect();
        for line in shown
            .split(|(_, value)| !value.is_finite())
            .filter(|it| !it.is_empty())
        {
            chart.draw_series(LineSeries::new(line.iter().copied(), LINE.stroke_width(2)))?;
        }
        if of_loss {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperRight)
                .label_font(FONT);
            legend.background_style(WHITE).draw()?;
        }
        Ok(())
    }
}
