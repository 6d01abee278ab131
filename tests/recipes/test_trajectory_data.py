import logging

import numpy as np
import polars as pl
import pytest
import torch

from sidmill.errors import InputError
from sidmill.recipes.trajectory.evaluation import metrics
from sidmill.recipes.trajectory.neighbours import neighbours
from sidmill.recipes.trajectory.network import constant_velocity
from sidmill.recipes.trajectory.params import AugmentParams
from sidmill.recipes.trajectory.reading import read_parts
from sidmill.recipes.trajectory.tracks import PEDESTRIANS, VEHICLES, Recording
from sidmill.recipes.trajectory.windows import Windows, augmented, balanced, split, tabulate

START = "Vehicle_ID,Frame_ID,Total_Frames,Global_Time,Local_X,Local_Y,Global_X,Global_Y,v_length,v_Width,v_Class,v_Vel"
ZONES = "O_Zone,D_Zone,Int_ID,Section_ID,Direction,Movement"
END = "Preceding,Following,Space_Headway,Time_Headway"
HEADERS = {18: f"{START},v_Acc,Lane_ID,{END}", 25: f"{START},v_Acc,Lane_ID,{ZONES},{END},Location"}
WALK = [(frame, agent, agent + frame / 40, -1.25) for frame in (0, 10, 20) for agent in (1, 2)]


def ngsim(width, vehicle, frame, y, origin=1118846978900, location="us-101", blank="0"):
    cells = [vehicle, frame, 3, origin + 100 * frame, 10.0, y, 6451137.6, 1873344.9, 14.5, 4.9, 2, 40.0, 0.0, 2]
    return cells + [blank] * 6 * (width > 18) + [0, 0, 0.0, 0.0] + [location] * (width == 25)


def lines(rows, separator="\t"):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def read_recordings(path, **stated):
    return read_parts({"": [path]}, **stated)


def read(folder, text, name="tracks.txt", **stated):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_recordings(folder / name, **stated)


def crowd(scene="square", agents=40, seed=0, frames=400):
    """People who come and go, and whose tracks have a few gaps."""
    rng = np.random.default_rng(seed)
    agent = np.arange(agents).repeat(40)
    frame = rng.integers(frames, size=agents)[agent] + np.tile(np.arange(40), agents)
    kept = rng.random(len(agent)) > 0.01
    return Recording(scene, agent[kept], 10 * frame[kept], rng.uniform(-8, 8, (kept.sum(), 2)), 10)


@pytest.mark.parametrize(
    "text",
    [
        lines(WALK),
        lines(WALK[::-1], "   "),
        lines([map(float, row) for row in WALK], " "),
        lines([(f"{cell:.18e}" for cell in row) for row in WALK], " "),
        lines([(f'"{cell}"' for cell in row) for row in WALK]),
        lines(WALK[:3]) + lines(WALK[3:], " "),
        "\ufeff" + lines(WALK, ",").replace("\n", "\r\n\r\n"),
        lines(WALK, ";").replace(".", ","),
        lines(WALK).replace(".", ","),
        "Campus, June\n\nY,X,Ped ID,FRAME,note\n" + lines([(*row[::-1], '"a, b"') for row in WALK], ",") + ",,,,\n",
    ],
)
def test_pedestrian_files_give_the_same_tracks_however_they_were_saved(tmp_path, text):
    layout, (recording,) = read(tmp_path, text)
    assert (layout, recording.step) == (PEDESTRIANS, 10)
    assert recording.agent.tolist() == [1, 1, 1, 2, 2, 2]
    assert recording.points.tolist() == [[x, -1.25] for x in (1, 1.25, 1.5, 2, 2.25, 2.5)]


@pytest.mark.parametrize(
    ("width", "header", "separator"),
    [(18, True, ","), (18, False, "  "), (18, False, ","), (24, False, " "), (25, True, ","), (25, False, " ")],
)
def test_each_ngsim_layout_gives_metres_at_5_hz(tmp_path, width, header, separator):
    rows = [ngsim(width, 7, frame, 5.0 * frame, blank="" if header else "NA") for frame in range(2, 7)]
    layout, (recording,) = read(tmp_path, (HEADERS[width] + "\n" if header else "") + lines(rows, separator))
    assert (layout, recording.frame.tolist()) == (VEHICLES, [1, 2, 3])
    np.testing.assert_allclose(recording.points, [[3.048, 3.048, 2], [3.048, 6.096, 2], [3.048, 9.144, 2]])


def test_the_portal_file_is_sorted_and_parted_by_location_and_period(tmp_path, caplog):
    later = 1118846978900 + 880_000
    rows = [
        ngsim(25, 1500, frame, y + frame, origin, location, "")
        for frame in (9004, 9000, 9002, 9000)
        for y, origin, location in [(0.5, later, "us-101"), (1.5, later - 880_000, "us-101"), (2.5, later, "i-80")]
    ]
    grouped = [[cell if isinstance(cell, str) else f'"{cell:,}"' for cell in row] for row in rows]
    _, recordings = read(tmp_path, HEADERS[25] + "\n" + lines(grouped, ","), "portal.csv", unit="ft")
    assert [recording.scene for recording in recordings] == ["i-80", "us-101", "us-101"]
    for recording, y in zip(recordings, (2.5, 1.5, 0.5), strict=True):
        np.testing.assert_allclose(recording.points[:, 1] / 0.3048, [9000 + y, 9002 + y, 9004 + y], atol=0.002)
    assert "1 row(s) repeat an earlier one, such as line 11" in caplog.text


def road(header, metre=1.0, rate=10, speed=20, clock=False, apart=0):
    """Three vehicles for 8 s, in lanes of 3.7 m. They drive abreast unless they start seconds `apart`."""
    rows = [
        (lane, frame + int(apart * rate * lane), 3.7 * lane * metre, speed * frame / rate * metre, lane)
        + (round(1e12 + 1000 * (frame / rate + apart * lane)),) * clock
        for lane in (1, 2, 3)
        for frame in range(int(8 * rate) + 1)
    ]
    return lines([("Vehicle_ID", "Frame_ID", header, "Lane_ID", *["Global_Time"] * clock), *rows], ",")


PLAIN, FEET = "Local_X,Local_Y", 1 / 0.3048


@pytest.mark.parametrize(
    ("text", "stated"),
    [
        (road(PLAIN, FEET), {}),
        (road("local_x(m),local_y(m)"), {}),
        (road("Local X [ft],Local Y [ft]", FEET), {"unit": "m"}),
        (road("Local_X_metres,Local_Y_metres"), {}),
        (road(PLAIN), {"unit": "m"}),
        (road(PLAIN, FEET, rate=25), {"rate": 25}),
        (road(PLAIN, FEET, rate=24, clock=True), {}),
        (road(PLAIN, FEET, rate=12.5, clock=True), {}),
        (road(PLAIN, FEET, rate=5, clock=True), {}),
    ],
    ids=range(9),
)
def test_the_same_road_in_any_unit_and_at_any_frame_rate_gives_the_same_tracks(tmp_path, text, stated):
    _, (recording,) = read(tmp_path, text, **stated)
    assert recording.frame.tolist() == [*range(41)] * 3
    expected = [(3.7 * lane, 4 * step, lane) for lane in (1, 2, 3) for step in range(41)]
    np.testing.assert_allclose(recording.points, expected, atol=0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (road(PLAIN, speed=35, clock=True), "in ft at 10 frames a second, a lane is about 1.1 m wide. State the unit"),
        (road(PLAIN, speed=35, apart=20), "a lane is about 1.1 m wide. State the unit"),
        (road(PLAIN, apart=20).replace("Lane_ID", "note"), "move at 6.1 m/s.*the unit"),
        (road("Local_X (m),Local_Y (m)", rate=25), "move at 8.0 m/s.*State the frame rate"),
        (road(PLAIN, FEET, rate=2), "move at 100.0 m/s.*the frame rate"),
        (road(PLAIN, FEET, rate=2, clock=True), "frame rate is 2 a second, but vehicles need 5"),
        (road("Local_X (m),Local_Y (ft)"), "different units"),
        (lines((frame, 1, 0.05 * frame, 0) for frame in range(9)), "move at 0.1 m/s.*the unit.*the frame rate"),
    ],
    ids=range(8),
)
def test_tracks_that_do_not_fit_the_usual_unit_and_frame_rate_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_jam_is_read_once_its_lanes_fit_and_it_has_a_clock(tmp_path):
    assert read(tmp_path, road(PLAIN, FEET, speed=1, clock=True))[1][0].points[:, 1].max() == 8


def test_people_filmed_at_a_stated_rate_are_taken_every_four_tenths_of_a_second(tmp_path):
    _, (recording,) = read(tmp_path, lines((frame, 1, 0.05 * frame, 0) for frame in range(25)), rate=25)
    np.testing.assert_allclose(recording.points[:, 0], [0, 0.5, 1])


def test_real_vehicles_in_metres_and_in_feet_are_the_same_to_the_bit(data, tmp_path):
    metres = pl.read_parquet(data / "ngsim/us101.parquet").head(30_000)
    metres.write_parquet(tmp_path / "named.parquet")
    plain = metres.rename({"local_x(m)": "Local_X", "local_y(m)": "Local_Y"})
    plain.write_parquet(tmp_path / "plain.parquet")
    plain.with_columns((pl.col("^Local.*$") * FEET).round(3)).write_parquet(tmp_path / "feet.parquet")
    one, other = (read_recordings(tmp_path / f"{name}.parquet")[1] for name in ("named", "feet"))
    np.testing.assert_equal([each.points for each in one], [each.points for each in other])
    with pytest.raises(InputError, match="State the unit"):
        read_recordings(tmp_path / "plain.parquet")


def test_parquet_reads_as_text_does(tmp_path):
    pl.DataFrame(WALK, ["frame", "agent", "x", "y"], orient="row").write_parquet(tmp_path / "walk.parquet")
    assert read_recordings(tmp_path / "walk.parquet")[1][0].points[:, 0].tolist() == [1, 1.25, 1.5, 2, 2.25, 2.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "the file is empty"),
        ("frame,agent,x,y\n", "no rows of data"),
        ("Dear diary\n", "no known header and no row of numbers"),
        ("1 2 3 4 5\n", "line 1: 5 columns and no header"),
        ("0 1 2 3\n\n10 1 2\n", r"line 3: 3 cell\(s\), but line 1 has 4"),
        ("0 1 ? 3\n10 1 2 3\n", 'line 1: x is "\\?"'),
        ("0 1 2 3\n10 1 2 nan\n", 'line 2: y is "nan"'),
        ("0 1 2 3\n10 1 1e30 3\n", 'line 2: x is "1e30"'),
        ("0,1,2,3\n10,,2,3\n", 'line 2: agent is ""'),
        ("0 1 2 3\n0.4 1 2 3\n", 'line 2: frame is "0.4", but must be a whole number'),
        ("0;1;2.5;3\n10;1;2,5;3\n", 'line 2: x is "2,5"'),
        ("0 1 2 3\n0 2 2 3\n0 1 2 4\n", "line 3: agent 1 in frame 0 has another position on line 1"),
        ("Vehicle_ID,Frame_ID,Local_X\n1,2,3\n", 'no column "Local_Y"'),
        ("frame,agent,x,y,X\n1,2,3,4,5\n", 'column "x" appears twice'),
        ("0 1 2 3\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_that_says_where(tmp_path, text, message):
    with pytest.raises(InputError, match=f"tracks.txt.*{message}"):
        read(tmp_path, text)


def test_a_folder_names_its_scenes_and_holds_one_kind_of_tracks(tmp_path):
    with pytest.raises(InputError, match="no file in it ends in"):
        read_recordings(tmp_path)
    for name in ("students001.txt", "students003.txt", "Mall.CSV"):
        read(tmp_path, lines(WALK), name)
    (tmp_path / "README.txt").write_text("Tracks.")
    assert [recording.scene for recording in read_recordings(tmp_path)[1]] == ["mall", "univ", "univ"]
    read(tmp_path, lines([ngsim(18, 1, 2, 3.0)]), "road.txt")
    with pytest.raises(InputError, match=r"Mall\.CSV holds pedestrians and road\.txt holds vehicles"):
        read_recordings(tmp_path)


@pytest.mark.parametrize("seed", range(2))
def test_windows_are_those_that_a_search_of_every_row_finds(seed):
    other, recording = crowd("other", seed=9), crowd(agents=25, seed=seed, frames=40)
    rows = split([other, recording], PEDESTRIANS, "square", "test")["test"]
    histories, future = Windows(tabulate([other, recording], PEDESTRIANS), rows, PEDESTRIANS).cut()

    points = recording.points - np.median(recording.points, 0)
    at = dict(zip(zip(recording.agent.tolist(), recording.frame.tolist(), strict=True), points, strict=True))
    whole = [(agent, frame) for agent, frame in at if all((agent, frame + 10 * k) in at for k in range(-7, 13))]
    assert len(whole) == len(rows)
    for index, (agent, frame) in list(enumerate(whole))[::7]:
        gaps = sorted((np.linalg.norm(at[key] - at[agent, frame]), key[0]) for key in at if key[1] == frame)
        expected = np.full((9, 8, 2), np.nan)
        for slot, each in enumerate([each for gap, each in gaps[:9] if gap < 10]):
            for ago in range(8):
                if (each, frame - 10 * ago) not in at:
                    break
                expected[slot, 7 - ago] = at[each, frame - 10 * ago]
        np.testing.assert_allclose(histories[index], expected, atol=1e-5)
        np.testing.assert_allclose(future[index], [at[agent, frame + 10 * k] for k in range(1, 13)], atol=1e-5)


def test_agents_on_one_point_are_neighbours_of_each_other_and_never_of_themselves():
    stacked = Recording("pile", np.arange(12), np.zeros(12, int), np.ones((12, 2)), 1)
    for row, others in enumerate(tabulate([stacked], PEDESTRIANS)["neighbours"]):
        assert len(set(others) - {row, -1}) == 8


@pytest.mark.parametrize("count", [1, 12, 150])
def test_neighbours_by_lane_are_those_that_a_search_of_every_row_finds(count):
    rng = np.random.default_rng(count)
    frame, lane, y = rng.integers(3, size=count), rng.choice([1, 2, 3, 5], count), rng.uniform(0, 300, count)
    found = neighbours(frame, np.column_stack([3.7 * lane, y, lane]), VEHICLES.reaching(100))
    for row in range(count):
        expected = set()
        for side in (-1, 0, 1):
            queue = sorted(np.flatnonzero((frame == frame[row]) & (lane == lane[row] + side)), key=y.__getitem__)
            if queue:
                place = np.abs(y[queue] - y[row]).argmin()
                around = queue[max(0, place - 1) : place + 2]
                expected |= {each for each in around if 20 * (3.7 * side) ** 2 + (y[each] - y[row]) ** 2 / 2 < 5000}
        assert sorted(found[row][found[row] >= 0]) == sorted(expected - {row})


def test_the_lanes_keep_the_vehicle_ahead_in_view_beside_a_jam_unless_one_is_unknown():
    points = np.array([(0, 0, 1), (0, 60, 1), *((3.7, y, 2) for y in range(-35, 36, 7))])
    assert 1 in neighbours(np.zeros(13), points, VEHICLES)[0]
    points[-1, 2] = np.nan
    assert set(neighbours(np.zeros(13), points, VEHICLES)[0]) < set(range(2, 13))


def test_a_cell_that_is_no_lane_number_makes_the_lane_unknown_and_is_announced(tmp_path, caplog):
    rows = [(1, 2 * step, 0, 10 * step, lane) for step, lane in enumerate(["2", "2.0", "", "ramp", "2.5", "-1"])]
    _, (recording,) = read(tmp_path, "Vehicle_ID,Frame_ID,Local_X,Local_Y,lane id\n" + lines(rows, ","))
    np.testing.assert_equal(recording.points[:, 2], [2, 2, *[np.nan] * 4])
    assert "4 row(s) have no lane number, such as line 4" in caplog.text


def test_a_split_by_time_puts_no_frame_in_two_parts():
    recording = crowd(agents=200, frames=1000)
    parts = split([recording], PEDESTRIANS, None, "test")
    train, validation, test = (recording.frame[rows] for rows in parts.values())
    assert train.max() + 120 < validation.min() - 70
    assert validation.max() + 120 < test.min() - 70
    assert len(train) / len(test) == pytest.approx(3.5, rel=0.15)


def test_a_short_recording_is_split_by_agent():
    recording = crowd(agents=3, frames=1)
    parts = split([recording], PEDESTRIANS, None, "test")
    assert [set(recording.agent[rows]) for rows in parts.values()] == [{0}, {1}, {2}]


def test_the_smallest_scene_is_left_out_and_announced(caplog):
    large, small = crowd("large"), crowd("small", agents=10)
    with caplog.at_level(logging.INFO, "sidmill"):
        parts = split([large, small], PEDESTRIANS, None, "test")
    assert max(parts["train"].max(), parts["validation"].max()) < len(large.frame) <= parts["test"].min()
    assert 'Testing on scene "small"' in caplog.text


@pytest.mark.parametrize(
    ("recordings", "layout", "scene", "message"),
    [
        ([crowd("a"), crowd("b")], PEDESTRIANS, "c", 'the scenes are "a", "b"'),
        ([crowd("a")], PEDESTRIANS, "A", "the only scene"),
        ([crowd(agents=2, frames=1)], PEDESTRIANS, None, "at least 3 agents"),
        ([crowd()], VEHICLES, None, r"no agent has 41 positions in a row \(8 s\)"),
    ],
)
def test_data_that_cannot_be_split_are_refused(recordings, layout, scene, message):
    with pytest.raises(InputError, match=message):
        split(recordings, layout, scene, "test")


def test_a_scene_a_ninth_the_size_is_repeated_three_times():
    assert balanced(np.arange(10), np.array([0] * 9 + [2])).tolist() == [*range(10), 9, 9]


def test_augmentation_stretches_past_and_future_alike_and_jitters_only_the_past():
    histories, future = np.ones((2000, 3, 8, 2), np.float32), np.ones((2000, 12, 2), np.float32)
    histories, future = augmented(histories, future, AugmentParams(), np.random.default_rng(0))
    stretch = future[:, 0]
    assert (future == stretch[:, None]).all()
    assert (np.abs(stretch[:, 0]) == stretch[:, 1]).all()
    assert (stretch[:, 0] < 0).mean() == pytest.approx(0.5, abs=0.05)
    assert (stretch[:, 1].min(), stretch[:, 1].max()) == pytest.approx((1 / 1.5, 1.5), abs=0.01)
    jitter = (histories - stretch[:, None, None]).std((1, 2, 3))
    assert ((jitter > 0).mean(), jitter[jitter > 0].mean()) == pytest.approx((0.4, 0.025), rel=0.1)


def test_constant_velocity_has_its_known_errors_on_eth_and_ucy(data):
    known = {
        "eth": (1.075, 2.282),
        "hotel": (0.319, 0.614),
        "univ": (0.524, 1.165),
        "zara1": (0.427, 0.952),
        "zara2": (0.324, 0.724),
    }
    layout, recordings = read_recordings(data / "eth_ucy")
    table = tabulate(recordings, layout)
    for scene, expected in known.items():
        windows = Windows(table, split(recordings, layout, scene, "test")["test"], layout)
        histories, future = map(torch.from_numpy, windows.cut())
        found = metrics(constant_velocity(histories[:, 0], 12) - future, layout)
        assert (found["ade"], found["fde"]) == pytest.approx(expected, abs=6e-4)
