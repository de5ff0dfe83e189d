//! The picture of a run's losses.

use plotters::{coord::Shift, prelude::*};

use super::metrics::Point;

pub(super) const CURVE_FILE: &str = "loss.svg";
/// A longer run's losses are averaged down to this many.
const MOST_POINTS: usize = 500;
/// The losses of the first steps, which would flatten the rest, may lie above the picture.
const STEEP_SHARE: f64 = 0.02;
const TRAINING: RGBColor = RGBColor(31, 119, 180);
const HELD_OUT: RGBColor = RGBColor(230, 110, 10);

pub(super) fn draw(points: &[Point]) -> String {
    let series = |pick: fn(&Point) -> Option<f64>| {
        Vec::from_iter(points.iter().filter_map(|point| Some((point.step as f64, pick(point)?))))
    };
    let (losses, held_out) = (series(|point| point.loss), series(|point| point.val_loss));
    let mean = |chunk: &[(f64, f64)]| {
        let (steps, sum) = chunk.iter().fold((0.0, 0.0), |sums, point| (sums.0 + point.0, sums.1 + point.1));
        (steps / chunk.len() as f64, sum / chunk.len() as f64)
    };
    let training: Vec<_> = losses.chunks(losses.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();

    let (mut svg, steps) = (String::new(), points.last().map_or(1, |point| point.step));
    let area = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
    chart(area, steps as f64, &training, &held_out).expect("a string takes any picture");
    svg
}

fn chart(
    area: DrawingArea<SVGBackend, Shift>,
    steps: f64,
    training: &[(f64, f64)],
    held_out: &[(f64, f64)],
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    let after_start = || held_out.iter().filter(|point| point.0 > 0.0);
    let shown = || training[(STEEP_SHARE * training.len() as f64) as usize..].iter().chain(after_start());
    let [least, most] =
        [f64::min, f64::max].map(|pick| shown().map(|point| point.1).reduce(pick).unwrap_or(0.0));
    let margin = 0.05 * (most - least).max(0.01 * most).max(0.01);
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(20)
        .x_label_area_size(44)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..steps, least - margin..most + margin)?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("step").y_desc("loss").label_style(("sans-serif", 16)).max_light_lines(0);
    mesh.x_labels(10.min(steps as usize + 1)).x_label_formatter(&|step| format!("{step:.0}")).draw()?;

    let inside = training.iter().copied().skip_while(|point| point.1 > most + margin);
    let held_out =
        held_out.iter().copied().filter(|point| (least - margin..=most + margin).contains(&point.1));
    let lines = [
        ("training", TRAINING, LineSeries::new(inside, TRAINING)),
        ("held out", HELD_OUT, LineSeries::new(held_out, HELD_OUT.filled()).point_size(4)),
    ];
    for (name, colour, line) in lines {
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
