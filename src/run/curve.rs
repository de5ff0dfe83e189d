//! Pictures of losses, as SVG.

use plotters::{coord::Shift, prelude::*};

use super::metrics::Point;

pub(super) const CURVE_FILE: &str = "loss.svg";
/// A longer series is averaged down to this many.
const MOST_POINTS: usize = 500;
/// The losses of the first steps, which would flatten the rest, may lie above the picture.
const STEEP_SHARE: f64 = 0.02;
const COLOURS: [RGBColor; 8] = [
    RGBColor(31, 119, 180),
    RGBColor(230, 110, 10),
    RGBColor(44, 160, 44),
    RGBColor(214, 39, 40),
    RGBColor(148, 103, 189),
    RGBColor(140, 86, 75),
    RGBColor(227, 119, 194),
    RGBColor(90, 90, 90),
];

pub(super) struct Series {
    name: String,
    points: Vec<(f64, f64)>,
    /// Whether it has a value for each step, and so no dots.
    is_dense: bool,
}

impl Series {
    pub fn new(name: &str, points: &[(f64, f64)], is_dense: bool) -> Self {
        let mean = |chunk: &[(f64, f64)]| {
            let (places, sum) =
                chunk.iter().fold((0.0, 0.0), |sums, point| (sums.0 + point.0, sums.1 + point.1));
            (places / chunk.len() as f64, sum / chunk.len() as f64)
        };
        let points = points.chunks(points.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();
        Self { name: name.into(), points, is_dense }
    }

    /// The values that the picture must hold.
    fn shown(&self) -> impl Iterator<Item = f64> {
        let steep = if self.is_dense { (STEEP_SHARE * self.points.len() as f64) as usize } else { 0 };
        // The start weights' is steep too, but it may be all there is.
        let is_alone = self.points.len() == 1;
        self.points[steep..].iter().filter(move |point| point.0 > 0.0 || is_alone).map(|point| point.1)
    }
}

/// One run's losses, against its steps.
pub(super) fn draw(points: &[Point]) -> String {
    let series = |name, pick: fn(&Point) -> Option<f64>, is_dense| {
        let points = points.iter().filter_map(|point| Some((point.step as f64, pick(point)?)));
        Series::new(name, &Vec::from_iter(points), is_dense)
    };
    let all =
        [series("training", |point| point.loss, true), series("held out", |point| point.val_loss, false)];
    let steps = points.last().map_or(1, |point| point.step);
    picture(&all, steps as f64, ["step", "loss"], |step| format!("{step:.0}"))
}

/// The horizontal axis goes from 0 to `end`.
pub(super) fn picture(series: &[Series], end: f64, axes: [&str; 2], label: fn(&f64) -> String) -> String {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
    chart(area, series, end, axes, label).expect("a string takes any picture");
    svg
}

fn chart(
    area: DrawingArea<SVGBackend, Shift>,
    series: &[Series],
    end: f64,
    axes: [&str; 2],
    label: fn(&f64) -> String,
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    let [least, most] =
        [f64::min, f64::max].map(|pick| series.iter().flat_map(Series::shown).reduce(pick).unwrap_or(0.0));
    let margin = 0.05 * (most - least).max(0.01 * most).max(if most > 0.0 { 0.0 } else { 0.01 });
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(20)
        .x_label_area_size(44)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..end, least - margin..most + margin)?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(axes[0]).y_desc(axes[1]).label_style(("sans-serif", 16)).max_light_lines(0);
    mesh.x_labels((end as usize).min(9) + 1).x_label_formatter(&label).draw()?;

    for (Series { name, points, is_dense }, colour) in series.iter().zip(COLOURS.into_iter().cycle()) {
        let inside =
            points.iter().copied().filter(|point| (least - margin..=most + margin).contains(&point.1));
        // A line through one point shows nothing.
        let has_dots = !is_dense || inside.clone().count() == 1;
        let line = LineSeries::new(inside, colour.filled()).point_size(if has_dots { 4 } else { 0 });
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2));
        chart.draw_series(line)?.label(name).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    area.present()
}
