from omnimask.cli import app

app(prog_name="omnimask")
