//go:build unix

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// run runs a command in dir, and kills it if it hangs.
func run(t *testing.T, dir string, command ...string) (stdout, stderr string, status int) {
	t.Helper()
	if _, err := exec.LookPath(command[0]); err != nil {
		t.Skip(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var out, errs strings.Builder
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &out, &errs
	if err := cmd.Run(); cmd.ProcessState == nil || ctx.Err() != nil {
		t.Fatalf("%s: %v", command[0], err)
	}
	return out.String(), errs.String(), cmd.ProcessState.ExitCode()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// makeTree returns a new directory with the given files, by path and content.
func makeTree(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		check(t, os.WriteFile(path, []byte(content), 0o644))
	}
	return dir
}

// assertSums checks that command, run in dir, prints what sha256sum does for the files.
func assertSums(t *testing.T, dir, prefix string, files map[string]string, command ...string) {
	t.Helper()
	var paths []string
	for name := range files {
		paths = append(paths, prefix+name)
	}
	slices.Sort(paths)
	expected, _, _ := run(t, dir, append([]string{"sha256sum"}, paths...)...)
	got, stderr, status := run(t, dir, command...)
	if got != expected || status != 0 || !strings.Contains(stderr, "SCHED ") {
		t.Errorf("status %d, and the output\n%s%s\nexpected\n%s", status, got, stderr, expected)
	}
}

func TestDirhash(t *testing.T) {
	dirhash := filepath.Join(t.TempDir(), "dirhash")
	if _, stderr, status := run(t, ".", "go", "build", "-buildvcs=false", "-o", dirhash); status != 0 {
		t.Fatal(stderr)
	}

	t.Run("prints what sha256sum does for regular files", func(t *testing.T) {
		files := map[string]string{
			"empty": "", "large": strings.Repeat("several reads ", 50_000),
			"a/b/c": "1", "a.b": "2", "a b": "3", ".hidden": "4", "-flag": "5",
			"naïve/日本語": "6", `back\slash`: "7", "new\nline": "8", "tab\t*": "9",
		}
		dir := makeTree(t, files)
		check(t, os.Symlink("large", filepath.Join(dir, "link")))
		check(t, os.Symlink(".", filepath.Join(dir, "loop")))
		check(t, os.Mkdir(filepath.Join(dir, "vacant"), 0o755))
		assertSums(t, dir, "./", files, dirhash)
		assertSums(t, dir, dir+"/", files, dirhash, dir)
		assertSums(t, dir, dir+"/", files, dirhash, dir+"/")
	})

	t.Run("needs few descriptors", func(t *testing.T) {
		files := map[string]string{}
		for i := range 1000 {
			files[fmt.Sprintf("%d/%d", i%300, i)] = fmt.Sprint(i)
		}
		assertSums(t, makeTree(t, files), "./", files, "sh", "-c", `ulimit -n 128 && exec "$0"`, dirhash)
	})

	// Root ignores permissions, but nobody can open a path that is too long.
	t.Run("names an unreadable file and hashes the rest", func(t *testing.T) {
		dir := makeTree(t, map[string]string{"readable": ""})
		deep := dir
		for part := strings.Repeat("d", 200); os.Mkdir(filepath.Join(deep, part), 0o755) == nil; {
			deep = filepath.Join(deep, part)
		}
		root, err := os.OpenRoot(deep)
		check(t, err)
		defer root.Close()
		name := strings.Repeat("f", 250)
		check(t, root.WriteFile(name, nil, 0o644))

		stdout, stderr, status := run(t, dir, dirhash, dir)
		if status != 1 || !strings.Contains(stderr, name) || strings.Contains(stdout, name) || !strings.HasSuffix(stdout, "/readable\n") {
			t.Errorf("status %d, and the output\n%s%s", status, stdout, stderr)
		}
	})

	t.Run("rejects bad arguments", func(t *testing.T) {
		dir := t.TempDir()
		if _, stderr, status := run(t, dir, dirhash, "missing"); status != 1 || !strings.Contains(stderr, "missing") {
			t.Errorf("a missing directory: status %d, and %q", status, stderr)
		}
		if _, stderr, status := run(t, dir, dirhash, "a", "b"); status != 2 || !strings.Contains(stderr, "usage") {
			t.Errorf("two directories: status %d, and %q", status, stderr)
		}
	})
}
