def test_the_demo_says_that_it_simulates_and_leaves_a_report(run, tmp_path):
    status, out, _ = run("demo", "--out", tmp_path)
    assert status == 0
    assert "simulated" in out
    assert "simulated" in (tmp_path / "report.html").read_text(encoding="utf-8")
    rates = [float(line.split()[3].rstrip("%")) for line in out.splitlines() if " s tests" in line]
    assert rates[0] > rates[1] > rates[2]
    assert rates[2] < 10
